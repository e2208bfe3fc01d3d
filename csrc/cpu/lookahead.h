// Fetches memory that will be needed next, a few lines at a time, from inside a product's loop.
// Asked for at once, the lines would stall the processor; not asked for, they would stall the
// packing. This way the arithmetic hides them.
#pragma once

#include "cpu/matrix.h"

namespace marlx::cpu::MARLX_TARGET {

// Pieces of memory at equal distances, in whole cache lines. They need not be mapped.
struct Region {
  std::uintptr_t piece = 0;
  Index stride = 0, piece_bytes = 0, lines = 0;

  // `rows` x `columns` of a matrix, from (r, c). Empty unless one of its strides is 1.
  template <class S>
  static MARLX_INLINE Region of(Strided<S> matrix, Index r, Index c, Index rows, Index columns) {
    if (matrix.column != 1 && matrix.row != 1) return {};
    const bool by_rows = matrix.column == 1;
    const Index offset = r * matrix.row + c * matrix.column;
    const Index stride = by_rows ? matrix.row : matrix.column;
    const Index count = by_rows ? rows : columns, size = by_rows ? columns : rows;
    if (stride == size) return stretch(matrix.data, offset, count * size);
    Region region = stretch(matrix.data, offset, size);
    region.stride = stride * sizeof(S);
    if (region.stride % kCacheLineBytes != 0) region.piece_bytes += kCacheLineBytes;
    region.lines = count * region.piece_bytes / kCacheLineBytes;
    return region;
  }

  // `size` elements, from data[offset].
  template <class S>
  static MARLX_INLINE Region stretch(const S* data, Index offset, Index size) {
    const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(data) + offset * sizeof(S);
    const Index lines = ceil_div(first % kCacheLineBytes + size * sizeof(S), kCacheLineBytes);
    return {first, 0, lines * kCacheLineBytes, lines};
  }
};

class Lookahead {
 public:
  // A register tile takes one turn for this much depth: about 200 cycles, in which the lines of the
  // turn before arrive.
  static constexpr Index kTurnDepth = 32;

  MARLX_INLINE explicit Lookahead(Region first = {}, Region second = {})
      : now_(first), later_(second) {
    if (is_done()) move_on();
  }

  MARLX_INLINE bool is_done() const { return now_.lines == 0; }

  MARLX_INLINE void spread_over(Index turns) {
    // Turns cost the tiles a little, so they end early rather than fetch fewer lines than this.
    constexpr Index kLeastPace = 8;
    if (!is_done()) pace_ = larger(ceil_div(now_.lines + later_.lines, turns), kLeastPace);
  }

  MARLX_INLINE void take_turns(Index turns) {
    if (is_done()) return;
    Index count = smaller(pace_ * turns, now_.lines), offset = offset_;
    std::uintptr_t piece = now_.piece;
    for (now_.lines -= count; count > 0; --count) {
      __builtin_prefetch(reinterpret_cast<const void*>(piece + offset), 0, 2);
      offset += kCacheLineBytes;
      if (offset == now_.piece_bytes) offset = 0, piece += now_.stride;
    }
    now_.piece = piece, offset_ = offset;
    if (is_done()) move_on();
  }

 private:
  MARLX_INLINE void move_on() { now_ = later_, later_.lines = 0, offset_ = 0; }

  Region now_, later_;
  Index offset_ = 0, pace_ = 0;
};

}  // namespace marlx::cpu::MARLX_TARGET

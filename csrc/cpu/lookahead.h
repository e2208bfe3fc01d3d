// Fetches memory that will be needed next, a few lines at a time, from inside a product's loop.
// Asked for at once, the lines would stall the processor; not asked for, they would stall the
// packing. This way the arithmetic hides them.
#pragma once

#include "cpu/matrix.h"

namespace marlx::cpu::MARLX_TARGET {

class Lookahead {
 public:
  // A register tile takes one turn for this much depth: about 200 cycles, in which the lines of the
  // turn before arrive.
  static constexpr Index kTurnDepth = 32;

  Lookahead() = default;

  // `count` pieces of `bytes`, `stride` bytes apart. They need not be mapped.
  MARLX_INLINE Lookahead(std::uintptr_t first, Index count, Index stride, Index bytes) {
    if (stride == bytes) bytes *= count, count = 1;
    const bool aligned = (first | stride) % kCacheLineBytes == 0;
    piece_ = first, stride_ = stride;
    piece_bytes_ = round_up(bytes, kCacheLineBytes) + (aligned ? 0 : kCacheLineBytes);
    lines_ = count * piece_bytes_ / kCacheLineBytes;
  }

  // The first `rows` x `columns` of a matrix, unless neither of its strides is 1.
  template <class S>
  static MARLX_INLINE Lookahead over(Strided<S> matrix, Index rows, Index columns) {
    constexpr Index kSize = sizeof(S);
    const auto first = reinterpret_cast<std::uintptr_t>(matrix.data);
    if (matrix.column == 1) return {first, rows, matrix.row * kSize, columns * kSize};
    if (matrix.row == 1) return {first, columns, matrix.column * kSize, rows * kSize};
    return {};
  }

  MARLX_INLINE void spread_over(Index turns) {
    // Turns cost the tiles a little, so they end early rather than fetch fewer lines than this.
    constexpr Index kLeastPace = 8;
    if (!is_done()) pace_ = larger(ceil_div(lines_, turns), kLeastPace);
  }

  MARLX_INLINE bool is_done() const { return lines_ == 0; }

  MARLX_INLINE void take_turns(Index turns) {
    if (is_done()) return;
    Index count = smaller(pace_ * turns, lines_), offset = offset_;
    std::uintptr_t piece = piece_;
    for (lines_ -= count; count > 0; --count) {
      __builtin_prefetch(reinterpret_cast<const void*>(piece + offset), 0, 2);
      offset += kCacheLineBytes;
      if (offset == piece_bytes_) offset = 0, piece += stride_;
    }
    piece_ = piece, offset_ = offset;
  }

 private:
  std::uintptr_t piece_ = 0;
  Index stride_ = 0, piece_bytes_ = 0, offset_ = 0, lines_ = 0, pace_ = 0;
};

}  // namespace marlx::cpu::MARLX_TARGET

// Transposes a small matrix, such as one image between its two memory formats.
#pragma once

#include "cpu/matrix.h"
#include "cpu/vec.h"

namespace marlx::cpu::MARLX_TARGET {

// kRows rows of `from`, which are at most one block's lanes.
template <int kRows, class T>
MARLX_INLINE void transpose_strip(Rows<T> to, Rows<const T> from, Index columns) {
  constexpr int kSide = simd::kBlockLanes<T>;
  across<T, 1>(columns, [=](auto span) MARLX_INLINE_LAMBDA {
    simd::Register<T> square[kSide] = {};
    MARLX_UNROLL
    for (int r = 0; r < kRows; ++r) square[r] = span.load(from[r]).part[0];
    simd::transpose_blocks<T>(square);
    T* line = to[span.start];
    MARLX_UNROLL
    for (int c = 0; c < kLanes<T>; ++c) {
      if (c >= span.count) break;
      memcpy(line + c * to.stride, reinterpret_cast<char*>(square + c % kSide) + c / kSide * 16,
             kRows * sizeof(T));
    }
  });
}

// `rows` rows of `from`, which are at most a register's lanes, and have at least a block's.
template <class T>
MARLX_INLINE void transpose_band(Rows<T> to, Rows<const T> from, Index rows, Index columns) {
  constexpr int kSide = simd::kBlockLanes<T>;
  // A last square that overlaps the one before it covers ragged columns.
  for (Index start = 0; start < columns; start += kSide) {
    const Index c = smaller(start, columns - kSide);
    simd::Register<T> square[kSide];
    MARLX_UNROLL
    for (int i = 0; i < kSide; ++i) {
      square[i] = simd::load_blocks(from.data + c, [&](int j) MARLX_INLINE_LAMBDA {
        return smaller(i + j * kSide, rows - 1) * from.stride;
      });
    }
    simd::transpose_blocks<T>(square);
    MARLX_UNROLL
    for (int i = 0; i < kSide; ++i) simd::store_first(to[c + i], square[i], rows);
  }
}

// to[c][r] = from[r][c], where `from` is [rows, columns].
template <class T>
[[gnu::noinline]] void transpose(Rows<T> to, Rows<const T> from, Index rows, Index columns) {
  constexpr int kSide = simd::kBlockLanes<T>;
  Index r = 0;
  if (rows > kSide && columns >= kSide) {
    for (; r + kLanes<T> <= rows; r += kLanes<T>) {
      transpose_band(to.from(0, r), from.from(r), kLanes<T>, columns);
    }
    if (r < rows) transpose_band(to.from(0, r), from.from(r), rows - r, columns);
    return;
  }
  for (; r + kSide <= rows; r += kSide)
    transpose_strip<kSide>(to.from(0, r), from.from(r), columns);
  if (r == rows) return;
  to = to.from(0, r), from = from.from(r);
  if constexpr (kSide == 4) {
    if (rows - r == 3) return transpose_strip<3>(to, from, columns);
    if (rows - r == 2) return transpose_strip<2>(to, from, columns);
  }
  transpose_strip<1>(to, from, columns);
}

}  // namespace marlx::cpu::MARLX_TARGET

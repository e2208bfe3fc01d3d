// Two-dimensional views, and the scratch memory behind them.
#pragma once

#include "cpu/target.h"

namespace marlx::cpu::MARLX_TARGET {

// A matrix with any strides.
template <class T>
struct Strided {
  const T* data;
  Index row, column;

  MARLX_INLINE Strided transposed() const { return {data, column, row}; }
  MARLX_INLINE Strided from(Index r, Index c) const {
    return {data + r * row + c * column, row, column};
  }
};

// A matrix whose element (r, c) is data[rows[r] + columns[c]].
template <class T>
struct Gathered {
  const T* data;
  const Index *rows, *columns;

  MARLX_INLINE Gathered transposed() const { return {data, columns, rows}; }
  MARLX_INLINE Gathered from(Index r, Index c) const { return {data, rows + r, columns + c}; }
};

// A matrix whose rows are contiguous. Null data stands for an absent one.
template <class T>
struct Rows {
  T* data = nullptr;
  Index stride = 0;

  MARLX_INLINE T* operator[](Index r) const { return data + r * stride; }
  MARLX_INLINE Rows from(Index r, Index c = 0) const {
    return {data ? data + r * stride + c : nullptr, stride};
  }
  MARLX_INLINE operator Rows<const T>() const { return {data, stride}; }
};

// The size of as few, about equal, parts of at most `most` as cover `size`.
MARLX_INLINE Index equal_parts(Index size, Index most, Index multiple = 1) {
  return size <= most ? size : round_up(ceil_div(size, ceil_div(size, most)), multiple);
}

// An odd number of cache lines per row spreads each column over all of the cache's sets.
template <class T>
MARLX_INLINE Index padded(Index width) {
  constexpr Index kLine = kCacheLineBytes / sizeof(T);
  return (ceil_div(width, kLine) | 1) * kLine;
}

// Hands out cache-line-aligned pieces of a block. Without a block it only measures.
class Arena {
 public:
  explicit Arena(char* block = nullptr) : block_(block) {}

  template <class T>
  T* take(Index count) {
    const Index start = used_;
    used_ += round_up(count * sizeof(T), kCacheLineBytes);
    return block_ ? reinterpret_cast<T*>(block_ + start) : nullptr;
  }

  template <class T>
  Rows<T> take_rows(Index rows, Index width) {
    return {take<T>(rows * padded<T>(width)), padded<T>(width)};
  }

  Index used() const { return used_; }

 private:
  char* block_;
  Index used_ = 0;
};

}  // namespace marlx::cpu::MARLX_TARGET

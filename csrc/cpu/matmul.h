// The matrix product that all CPU kernels share: c = a b + addend.
#pragma once

#include "core/threads.h"
#include "cpu/any_dtype.h"

namespace marlx::cpu::MARLX_TARGET {

// The register tile is kTileRows x kPanelVectors, and leaves a few registers for its operands.
constexpr int kTileRows = 6;
constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;
template <class T>
constexpr Index kPanelWidth = kPanelVectors * kLanes<T>;

template <class T>
struct Output {
  Rows<T> rows;
  Rows<const T> addend;  // absent, a bias (stride 0), or `rows` itself

  static MARLX_INLINE Output with_bias(Rows<T> rows, const T* bias) { return {rows, {bias, 0}}; }
  static MARLX_INLINE Output adding_if(bool add, Rows<T> rows) {
    return {rows, {add ? rows.data : nullptr, rows.stride}};
  }
  MARLX_INLINE Output from(Index r, Index c) const { return {rows.from(r, c), addend.from(r, c)}; }
};

// c is [rows, columns], a [rows, depth] and b [depth, columns]; all three are positive.
struct Extent {
  Index rows, columns, depth;
};

// The right operand: a matrix read in place, or a copy made by `pack` for repeated use.
template <class T>
struct Right {
  StoredMatrix matrix;
  const T* packed = nullptr;
};

// For the weights' gradients, rounding to pairs repays from this many rows and this depth.
constexpr Index kLeastForPairs = 8;

// Too much for the stack of a thread, which may have only 128 KiB.
constexpr Index kWideBlockBytes = 128 * 1024;

struct Method {
  // Whether both operands may be rounded to bfloat16, for a target that has dot products of pairs.
  bool in_pairs;
  // More than one splits a large product between them.
  Threads threads;
  // Whether b, or c, has to come from beyond the L2 cache.
  bool is_cold = false;
  // Null, or kWideBlockBytes of scratch for each of the threads, which makes a large c quicker.
  char* wide_blocks = nullptr;
  // Whether a comes from beyond the L2 cache.
  bool left_is_cold = false;
};

template <class T>
MARLX_INLINE Index packed_size(Index depth, Index columns, const Method& method) {
  return ceil_div(depth, 1 + method.in_pairs) * round_up(columns, kPanelWidth<T>);
}

template <class T>
void pack(T* to, const StoredMatrix& b, Index depth, Index columns, const Method& method);

// a is of T or, in pairs, of bfloat16; one of its strides is 1. c may overlap only its addend.
template <class T>
void multiply(const Output<T>& c, const StoredMatrix& a, const Right<T>& b, Extent extent,
              const Method& method);

// On one thread, and never in pairs. b is read in whole registers, also past its last column.
template <class T>
void multiply_gathered(const Output<T>& c, Gathered<T> a, Rows<const T> b, Extent extent);

}  // namespace marlx::cpu::MARLX_TARGET

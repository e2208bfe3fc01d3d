// The number formats, and the ways to multiply them.
#pragma once

#include "core/base.h"

namespace marlx::cuda {

struct Bfloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};

// Tensors and scratch hold Element; every sum, activation and recurrent state is a Sum.
template <class ElementType, class SumType, bool kOnTensorCores, int kRate>
struct Precision {
  using Element = ElementType;
  using Sum = SumType;
  static constexpr bool kTensorCores = kOnTensorCores;
  static constexpr int kFmasPerCycle = kRate;  // that a multiprocessor of an H100 should reach
};

// In the order of Dtype, then TF32.
using Precisions =
    Choices<Precision<float, float, false, 100>, Precision<double, double, false, 45>,
            Precision<Bfloat16, float, true, 1000>, Precision<Float16, float, true, 1000>,
            Precision<float, float, true, 500>>;
constexpr int kTf32Position = 4;

constexpr int kWarpSize = 32;

// The widest access that a thread can make, and the unit of asynchronous copies.
constexpr int kChunkBytes = 16;

template <class T>
constexpr int kPerChunk = kChunkBytes / sizeof(T);

// Neighbouring values, moved by as few instructions as possible.
template <class T, int N>
struct alignas(smaller(N * sizeof(T), kChunkBytes)) Pack {
  T values[N];

  MARLX_INLINE T& operator[](int index) { return values[index]; }
  MARLX_INLINE const T& operator[](int index) const { return values[index]; }
};

template <class T>
using Chunk = Pack<T, kPerChunk<T>>;

}  // namespace marlx::cuda

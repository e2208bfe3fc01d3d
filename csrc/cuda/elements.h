// Small pieces that all kernels share. Values are Elements in memory, and Sums in registers.
#pragma once

#include "cuda/crew.h"
#include "cuda/device.h"

namespace marlx::cuda {

MARLX_DEVICE float widen(float x) { return x; }
MARLX_DEVICE double widen(double x) { return x; }
MARLX_DEVICE void round_into(float& to, float x) { to = x; }
MARLX_DEVICE void round_into(double& to, double x) { to = x; }

// `smaller` in 32 bits, which takes half the registers.
MARLX_DEVICE int least(int a, int b) { return a < b ? a : b; }

template <class T>
using SumOf = decltype(widen(T{}));

// A thread's portion in elementwise work: four neighbouring features of one line.
constexpr int kQuad = 4;

template <class Sum>
using Quad = Pack<Sum, kQuad>;

template <int kAlignment>
MARLX_DEVICE bool is_aligned(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) % kAlignment == 0;
}

// Reads the first `count`; the others are zero. It does not wait for them, as widening does.
template <class T>
MARLX_DEVICE Quad<T> fetch_quad(const T* from, int count) {
  if (count == kQuad && is_aligned<alignof(Quad<T>)>(from)) {
    return *reinterpret_cast<const Quad<T>*>(from);
  }
  Quad<T> quad{};
  MARLX_UNROLL
  for (int i = 0; i < kQuad; ++i) {
    if (i < count) quad[i] = from[i];
  }
  return quad;
}

template <class T>
MARLX_DEVICE Quad<SumOf<T>> widen(const Quad<T>& quad) {
  return {widen(quad[0]), widen(quad[1]), widen(quad[2]), widen(quad[3])};
}

template <class T>
MARLX_DEVICE Quad<SumOf<T>> load_quad(const T* from, int count) {
  return widen(fetch_quad(from, count));
}

template <class T>
MARLX_DEVICE void store_quad(T* to, int count, const Quad<SumOf<T>>& values) {
  Quad<T> stored;
  MARLX_UNROLL
  for (int i = 0; i < kQuad; ++i) round_into(stored[i], values[i]);
  if (count == kQuad && is_aligned<alignof(Quad<T>)>(to)) {
    *reinterpret_cast<Quad<T>*>(to) = stored;
  } else {
    MARLX_UNROLL
    for (int i = 0; i < kQuad; ++i) {
      if (i < count) to[i] = stored[i];
    }
  }
}

template <class Sum>
MARLX_DEVICE void add_to(Quad<Sum>& total, const Quad<Sum>& more) {
  MARLX_UNROLL
  for (int i = 0; i < kQuad; ++i) total[i] += more[i];
}

template <class Sum>
MARLX_DEVICE Quad<Sum> times(const Quad<Sum>& a, const Quad<Sum>& b) {
  return {a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]};
}

template <class Sum>
MARLX_DEVICE Sum sum_of(const Quad<Sum>& quad) {
  return (quad[0] + quad[1]) + (quad[2] + quad[3]);
}

// How many of a quad's features exist.
MARLX_DEVICE int quad_count(int feature, int features) { return least(kQuad, features - feature); }

// Calls use(i, fetch(i)) for i from `first` to `end`, with several fetches waiting for memory at
// once.
template <class Count, class Fetch, class Use>
MARLX_DEVICE void for_each_fetched(Count first, Count end, Count stride, Fetch fetch, Use use) {
  constexpr int kInFlight = 4;
  MARLX_NO_UNROLL
  for (; first < end; first += kInFlight * stride) {
    decltype(fetch(first)) fetched[kInFlight] = {};
    MARLX_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * stride < end) fetched[i] = fetch(first + i * stride);
    }
    MARLX_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * stride < end) use(first + i * stride, fetched[i]);
    }
  }
}

// Every lane receives the same bits.
template <class Sum>
MARLX_DEVICE Sum warp_sum(Sum value) {
  MARLX_UNROLL
  for (int mask = kWarpSize / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
  return value;
}

MARLX_DEVICE void meet(const Crew& crew) {
  if (crew.meeting == Crew::kInBlock) {
    sync_block();
  } else if (crew.meeting == Crew::kInCluster) {
    sync_cluster();
  } else {
    sync_grid();
  }
}

}  // namespace marlx::cuda

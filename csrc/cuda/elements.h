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

MARLX_DEVICE int warp_index() { return thread_index() / kWarpSize; }
MARLX_DEVICE int lane_index() { return thread_index() % kWarpSize; }

// The quotient and the remainder of a division by a power of two, which takes no division.
struct Split {
  int high, low;
};
MARLX_DEVICE Split split(int value, int power_of_two) {
  return {value >> highest_bit(power_of_two), value & (power_of_two - 1)};
}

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

// Whether one access moves the quad.
template <class T>
MARLX_DEVICE bool is_whole(const T* quad, int count) {
  return count == kQuad && is_aligned<alignof(Quad<T>)>(quad);
}

// Reads the first `count`; the others are zero. It does not wait for them, as widening does.
template <class T>
MARLX_DEVICE Quad<T> fetch_quad(const T* from, int count, bool whole) {
  if (whole) return *reinterpret_cast<const Quad<T>*>(from);
  Quad<T> quad{};
  MARLX_UNROLL
  for (int i = 0; i < kQuad; ++i) {
    if (i < count) quad[i] = from[i];
  }
  return quad;
}
template <class T>
MARLX_DEVICE Quad<T> fetch_quad(const T* from, int count) {
  return fetch_quad(from, count, is_whole(from, count));
}

template <class T>
MARLX_DEVICE Quad<T> fetch_strided(const T* from, Index stride, int count) {
  if (stride == 1) return fetch_quad(from, count);
  Quad<T> quad{};
  MARLX_UNROLL
  for (int i = 0; i < kQuad; ++i) {
    if (i < count) quad[i] = from[i * stride];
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
MARLX_DEVICE void store_quad(T* to, int count, bool whole, const Quad<SumOf<T>>& values) {
  Quad<T> stored;
  MARLX_UNROLL
  for (int i = 0; i < kQuad; ++i) round_into(stored[i], values[i]);
  if (whole) {
    *reinterpret_cast<Quad<T>*>(to) = stored;
  } else {
    MARLX_UNROLL
    for (int i = 0; i < kQuad; ++i) {
      if (i < count) to[i] = stored[i];
    }
  }
}

template <class T>
MARLX_DEVICE void store_quad(T* to, int count, const Quad<SumOf<T>>& values) {
  store_quad(to, count, is_whole(to, count), values);
}

// The same quad of features in each line of a matrix. It looks at the alignment only once.
template <class T>
class QuadColumn {
 public:
  // Absent if `matrix` is.
  MARLX_DEVICE QuadColumn(const Dense& matrix, Index first_line, int feature, int count)
      : top_(matrix.data ? matrix.at<T>(first_line, feature) : nullptr),
        pitch_(static_cast<unsigned>(matrix.pitch)),
        count_(count),
        is_whole_(is_whole(top_, count) && pitch_ % kQuad == 0) {}

  MARLX_DEVICE explicit operator bool() const { return top_ != nullptr; }
  MARLX_DEVICE bool is_aligned() const { return top_ && is_whole_; }
  MARLX_DEVICE T* at(unsigned line) const { return top_ + std::uint64_t{line} * pitch_; }
  MARLX_DEVICE Quad<T> fetch(int line) const { return fetch_quad(at(line), count_, is_whole_); }
  MARLX_DEVICE void store(int line, const Quad<SumOf<T>>& values) const {
    store_quad(at(line), count_, is_whole_, values);
  }

 private:
  T* top_;
  unsigned pitch_;
  int count_;
  bool is_whole_;
};

template <class Sum>
MARLX_DEVICE void add_to(Quad<Sum>& total, const Quad<Sum> more) {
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
    arrive_at_cluster();
    wait_for_cluster();
  } else {
    sync_grid();
  }
}

}  // namespace marlx::cuda

// The CPU's lane type for csrc/math, and the loop that applies it along a row.
#pragma once

#include "cpu/halves.h"

namespace marlx::cpu::MARLX_TARGET {

// kCount registers that move together. A tanh is one long chain of dependent instructions, so
// only several of them side by side keep the pipelines full.
template <class T, int kCount>
struct Vec {
  using Scalar = T;
  using Register = simd::Register<T>;
  using Bits = simd::Bits<T>;
  struct Mask {
    decltype(Register{} < Register{}) part[kCount];
  };

  Register part[kCount];

  Vec() = default;
  template <simd::Native Number>
  MARLX_INLINE explicit Vec(Number value) {
    MARLX_UNROLL
    for (int i = 0; i < kCount; ++i) part[i] = simd::broadcast(static_cast<T>(value));
  }

  template <class Result = Vec, class Function>
  static MARLX_INLINE Result build(Function function) {
    Result result;
    MARLX_UNROLL
    for (int i = 0; i < kCount; ++i) result.part[i] = function(i);
    return result;
  }

  static MARLX_INLINE Bits sign_bit() { return Bits(simd::broadcast(T(-0.0))); }

#define MARLX_EACH(expression) [&](int i) MARLX_INLINE_LAMBDA { return expression; }
  friend MARLX_INLINE Vec operator+(Vec a, Vec b) {
    return build(MARLX_EACH(a.part[i] + b.part[i]));
  }
  friend MARLX_INLINE Vec operator-(Vec a, Vec b) {
    return build(MARLX_EACH(a.part[i] - b.part[i]));
  }
  friend MARLX_INLINE Vec operator*(Vec a, Vec b) {
    return build(MARLX_EACH(a.part[i] * b.part[i]));
  }
  friend MARLX_INLINE Vec operator/(Vec a, Vec b) {
    return build(MARLX_EACH(a.part[i] / b.part[i]));
  }
  friend MARLX_INLINE Vec operator-(Vec a) { return build(MARLX_EACH(-a.part[i])); }
  friend MARLX_INLINE Mask operator<(Vec a, Vec b) {
    return build<Mask>(MARLX_EACH(a.part[i] < b.part[i]));
  }
  friend MARLX_INLINE Mask operator<=(Vec a, Vec b) {
    return build<Mask>(MARLX_EACH(a.part[i] <= b.part[i]));
  }
  friend MARLX_INLINE Vec select(Mask mask, Vec yes, Vec no) {
    return build(MARLX_EACH(mask.part[i] ? yes.part[i] : no.part[i]));
  }
  friend MARLX_INLINE Vec at_most(Vec x, Vec limit) {
    return build(MARLX_EACH(simd::min<T>(limit.part[i], x.part[i])));
  }
  friend MARLX_INLINE Vec at_least(Vec x, Vec limit) {
    return build(MARLX_EACH(simd::max<T>(limit.part[i], x.part[i])));
  }
  friend MARLX_INLINE Vec magnitude(Vec x) {
    return build(MARLX_EACH(Register(Bits(x.part[i]) & ~sign_bit())));
  }
  friend MARLX_INLINE Vec with_sign_of(Vec x, Vec source) {
    return build(MARLX_EACH(Register(Bits(x.part[i]) | (Bits(source.part[i]) & sign_bit()))));
  }
  friend MARLX_INLINE Vec mantissa_to_exponent(Vec x) {
    return build(MARLX_EACH(Register(Bits(x.part[i]) << (simd::kIsFloat<T> ? 23 : 52))));
  }
#undef MARLX_EACH

  MARLX_INLINE T sum() const {
    Register total = part[0];
    MARLX_UNROLL
    for (int i = 1; i < kCount; ++i) total += part[i];
    const auto block = simd::sum_blocks<T>(total);
    if constexpr (simd::kIsFloat<T>) return (block[0] + block[1]) + (block[2] + block[3]);
    return block[0] + block[1];
  }
};

// The columns that one turn of `across` covers: kCount whole registers.
template <class T, int kCount>
struct WholeSpan {
  using V = Vec<T, kCount>;
  Index start;
  static constexpr Index count = kCount * kLanes<T>;

  MARLX_INLINE V load(const auto* row) const {
    return V::build([&](int i)
                        MARLX_INLINE_LAMBDA { return simd::load(row + start + i * kLanes<T>); });
  }
  MARLX_INLINE void store(auto* row, V value) const {
    MARLX_UNROLL
    for (int i = 0; i < kCount; ++i) simd::store(row + start + i * kLanes<T>, value.part[i]);
  }
  MARLX_INLINE V trim(V value) const { return value; }
};

// Or at most one register, at the end of the row.
template <class T>
struct LastSpan {
  using V = Vec<T, 1>;
  Index start, count;

  MARLX_INLINE V load(const auto* row) const {
    return V::build([&](int) MARLX_INLINE_LAMBDA { return simd::load_first(row + start, count); });
  }
  MARLX_INLINE void store(auto* row, V value) const {
    simd::store_first(row + start, value.part[0], count);
  }
  // Zeroes the lanes past the end, before they enter a sum.
  MARLX_INLINE V trim(V value) const {
    V lane;
    MARLX_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) lane.part[0][i] = static_cast<T>(i);
    return select(lane < V(count), value, V(0));
  }
};

// Calls body(span) for spans that cover the columns [0, width).
template <class T, int kCount, class Body>
MARLX_INLINE void across(Index width, Body body) {
  Index start = 0;
  for (; start + kCount * kLanes<T> <= width; start += kCount * kLanes<T>) {
    body(WholeSpan<T, kCount>{start});
  }
  for (; start < width; start += kLanes<T>) {
    body(LastSpan<T>{start, smaller(kLanes<T>, width - start)});
  }
}

// Only the start of a long row: from there the hardware follows by itself.
MARLX_INLINE void prefetch_row(const char* row, Index bytes) {
  const Index last = smaller(bytes, 8 * kCacheLineBytes) - 1;
  for (Index i = 0; i < last; i += kCacheLineBytes) __builtin_prefetch(row + i);
  __builtin_prefetch(row + last);
}

// Either side or both may be a half type. The rows must not overlap.
template <class To, class From>
MARLX_INLINE void copy_row(To* to, const From* from, Index width) {
  constexpr Index kL = kLanes<std::conditional_t<Half<To>, float, To>>;
  if (width < kL) return simd::store_first(to, simd::load_first(from, width), width);
  for (Index i = 0; i + kL < width; i += kL) simd::store(to + i, simd::load(from + i));
  simd::store(to + width - kL, simd::load(from + width - kL));
}

template <class T>
MARLX_INLINE void zero_row(T* to, Index width) {
  across<T, 1>(width, [&](auto span) MARLX_INLINE_LAMBDA { span.store(to, Vec<T, 1>(0)); });
}

template <class T>
MARLX_INLINE void scale_row(T* to, const T* from, T factor, Index width) {
  across<T, 1>(width, [&](auto span) MARLX_INLINE_LAMBDA {
    span.store(to, span.load(from) * Vec<T, 1>(factor));
  });
}

MARLX_INLINE float square_root(float x) { return __builtin_sqrtf(x); }
MARLX_INLINE double square_root(double x) { return __builtin_sqrt(x); }

template <class T>
MARLX_INLINE void add_row(T* to, const T* from, Index width) {
  across<T, 1>(width, [&](auto span)
                          MARLX_INLINE_LAMBDA { span.store(to, span.load(to) + span.load(from)); });
}

}  // namespace marlx::cpu::MARLX_TARGET

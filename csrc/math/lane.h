// csrc/math is written over a lane type V: float or double on CUDA, a vector on the CPU.
// A lane type has V(double), + - * /, < and <=, and the functions below; here are the scalar ones.
#pragma once

#include <math.h>
#include <string.h>

#include <type_traits>

#include "core/base.h"

namespace marlx::math {

template <class V>
struct Lane {
  using Scalar = typename V::Scalar;
};
template <>
struct Lane<float> {
  using Scalar = float;
};
template <>
struct Lane<double> {
  using Scalar = double;
};

template <class V>
constexpr bool kIsDouble = std::is_same_v<typename Lane<V>::Scalar, double>;

template <class T>
using IfScalar = std::enable_if_t<std::is_floating_point_v<T>, T>;

template <class T>
MARLX_INLINE IfScalar<T> select(bool condition, T yes, T no) {
  return condition ? yes : no;
}

// Both clamps let a NaN in x through.
template <class T>
MARLX_INLINE IfScalar<T> at_most(T x, T limit) {
  return limit < x ? limit : x;
}
template <class T>
MARLX_INLINE IfScalar<T> at_least(T x, T limit) {
  return x < limit ? limit : x;
}

// a / b for b from 1 / 2 to 2^126.
template <class V>
MARLX_INLINE V bounded_quotient(V a, V b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<V, float>) {
    // Division without its branch for extreme exponents: a reciprocal, and one step of Newton's.
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(b));
    const float estimate = a * reciprocal;
    return fmaf(fmaf(-estimate, b, a), reciprocal, estimate);
  }
#endif
  return a / b;
}

// a / b for b >= 1 / 2. On a GPU, a b that is NaN or beyond 2^126 counts as infinite.
template <class V>
MARLX_INLINE V quotient(V a, V b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<V, float>) b = fminf(b, 0x1p127f);
#endif
  return bounded_quotient(a, b);
}

template <class T>
MARLX_INLINE IfScalar<T> magnitude(T x) {
  return fabs(x);
}

// x must not be negative.
template <class T>
MARLX_INLINE IfScalar<T> with_sign_of(T x, T source) {
  return copysign(x, source);
}

// The number whose exponent field is the low bits of x's mantissa.
template <class T>
MARLX_INLINE IfScalar<T> mantissa_to_exponent(T x) {
  std::conditional_t<kIsDouble<T>, std::uint64_t, std::uint32_t> bits;
  memcpy(&bits, &x, sizeof x);
  bits <<= kIsDouble<T> ? 52 : 23;
  memcpy(&x, &bits, sizeof x);
  return x;
}

}  // namespace marlx::math

// Transcendental functions, good to about 2 ulp beyond the rounding of their argument. NaN passes
// through all of them. The polynomials are Chebyshev fits (mpmath.chebyfit), highest power first.
#pragma once

#include "math/lane.h"

namespace marlx::math {

template <class V, class... Rest>
MARLX_INLINE V polynomial(V x, double leading, Rest... rest) {
  V sum = V(leading);
  ((sum = sum * x + V(rest)), ...);
  return sum;
}

// exp(x) = scale * above / below, where above - below = r and |r| <= ln(2) / 2. As a quotient,
// it shares its division with the sigmoid or tanh around it, and needs half the terms.
template <class V>
struct ExpQuotient {
  V scale, r, above, below;

  // x must be within the range of `clamped`.
  MARLX_INLINE explicit ExpQuotient(V x) {
    // Adding this rounds to an integer, and leaves it in the mantissa with the exponent's bias.
    const V rounder = V(kIsDouble<V> ? 0x1.8p52 + 1023 : 0x1.8p23 + 127);
    const V shifted = x * V(1.4426950408889634) + rounder;
    scale = mantissa_to_exponent(shifted);
    r = x - (shifted - rounder) * V(0.6931471805599453);
    // below = r / expm1(r), which is 1 - r / 2 and then even powers.
    const V square = r * r;
    V even;
    if constexpr (kIsDouble<V>) {
      even = polynomial(square, 2.07185484403900984e-8, -8.26702942141879161e-7,
                        3.3068782354277541e-5, -1.38888888887814316e-3, 0.0833333333333333075);
    } else {
      even = polynomial(square, -0.001384919393, 0.08333327364);
    }
    below = square * even + (r * V(-0.5) + V(1));
    above = below + r;
  }

  // At these limits the scale is exactly zero and infinity. So exp flushes to zero below the normal
  // range, and overflows half a binade early.
  static MARLX_INLINE ExpQuotient clamped(V x) {
    const V low = V(kIsDouble<V> ? -709.0 : -88.0), high = V(kIsDouble<V> ? 710.0 : 89.0);
    return ExpQuotient(at_most(at_least(x, low), high));
  }
};

template <class V>
MARLX_INLINE V exp(V x) {
  const auto e = ExpQuotient<V>::clamped(x);
  return e.scale * (V(1) + bounded_quotient(e.r, e.below));
}

// Past this, exp(-x) is lost when added to 1.
template <class V>
constexpr double kSaturation = kIsDouble<V> ? 40 : 20;

// For x <= 0.
template <class V>
MARLX_INLINE V negative_expm1(V x) {
  const ExpQuotient<V> e(at_least(x, V(-kSaturation<V>)));
  return e.scale * bounded_quotient(e.r, e.below) + (e.scale - V(1));
}

template <class V>
MARLX_INLINE V sigmoid(V x) {
  const auto e = ExpQuotient<V>::clamped(-x);
  return quotient(e.below, e.scale * e.above + e.below);
}

template <class V>
MARLX_INLINE V tanh(V x) {
  const V size = magnitude(x);
  const ExpQuotient<V> e(at_most(size + size, V(kSaturation<V>)));
  // expm1 * below, in a form that does not cancel near zero.
  const V excess = (e.scale - V(1)) * e.above + e.r;
  return with_sign_of(bounded_quotient(excess, e.below * V(2) + excess), x);
}

template <class V>
MARLX_INLINE V gaussian(V x) {
  return exp(V(-0.5) * x * x);
}

// The standard normal distribution function. Its tail is gaussian(x) * t * polynomial(2t - 1).
template <class V>
MARLX_INLINE V normal_cdf(V x) {
  const V t = quotient(V(1), magnitude(x) * V(0.25) + V(1));
  const V u = t * V(2) - V(1);
  V ratio;
  if constexpr (kIsDouble<V>) {
    ratio = polynomial(u, -5.49408273149336551e-10, 2.94462314540851258e-9, -1.81895484141987098e-9,
                       -1.88710219863267521e-8, 3.58751851693957673e-8, 6.63589786491493745e-8,
                       -2.52728910551865118e-7, -1.56935558542441333e-7, 1.47859502025869148e-6,
                       1.79153870478693679e-7, -8.78568218558387175e-6, -4.77104406378018534e-7,
                       5.77736308742480067e-5, 3.33360908693075366e-5, -4.07704601397980702e-4,
                       -8.69923093602563781e-4, 1.88504724077646748e-3, 0.0150991437228438306,
                       0.0466304644899433985, 0.0967843501855511215, 0.151974160492972749,
                       0.188821282603937882);
  } else {
    ratio = polynomial(u, 0.0001124403749, -0.000409134013, -0.0009172430313, 0.001898974079,
                       0.01510815106, 0.04662745115, 0.09678376364, 0.1519742997, 0.1888212895);
  }
  const V tail = gaussian(x) * t * ratio;
  return select(x < V(0), tail, V(1) - tail);
}

}  // namespace marlx::math

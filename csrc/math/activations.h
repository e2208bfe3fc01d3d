// The fused activations. To add one, list it here and in marlx/_ops/activations.py.
//
// forward(z, alpha) gives the output. backward(kept, grad, alpha) gives the gradient of z, where
// `kept` is the output if kKeepsOutput and z otherwise. NaN and infinity come out as in torch.
#pragma once

#include "math/elementary.h"

namespace marlx::math {

struct Identity {
  static constexpr const char* kName = "identity";
  static constexpr bool kKeepsOutput = true;

  template <class V>
  static MARLX_INLINE V forward(V z, V) {
    return z;
  }
  template <class V>
  static MARLX_INLINE V backward(V, V grad, V) {
    return grad;
  }
};

struct Tanh {
  static constexpr const char* kName = "tanh";
  static constexpr bool kKeepsOutput = true;

  template <class V>
  static MARLX_INLINE V forward(V z, V = V(0)) {
    return math::tanh(z);
  }
  template <class V>
  static MARLX_INLINE V backward(V y, V grad, V = V(0)) {
    return grad * (V(1) - y * y);
  }
};

struct Sigmoid {
  static constexpr const char* kName = "sigmoid";
  static constexpr bool kKeepsOutput = true;

  template <class V>
  static MARLX_INLINE V forward(V z, V = V(0)) {
    return sigmoid(z);
  }
  template <class V>
  static MARLX_INLINE V backward(V y, V grad, V = V(0)) {
    return grad * (V(1) - y) * y;
  }
};

struct Relu {
  static constexpr const char* kName = "relu";
  static constexpr bool kKeepsOutput = true;

  template <class V>
  static MARLX_INLINE V forward(V z, V) {
    return at_least(z, V(0));
  }
  template <class V>
  static MARLX_INLINE V backward(V y, V grad, V) {
    return select(y <= V(0), V(0), grad);
  }
};

// Keeps z, like Elu: with a negative alpha the output does not tell the sides apart.
struct LeakyRelu {
  static constexpr const char* kName = "leaky_relu";
  static constexpr bool kKeepsOutput = false;

  template <class V>
  static MARLX_INLINE V forward(V z, V alpha) {
    return select(V(0) < z, z, z * alpha);
  }
  template <class V>
  static MARLX_INLINE V backward(V z, V grad, V alpha) {
    return select(V(0) < z, grad, grad * alpha);
  }
};

struct Elu {
  static constexpr const char* kName = "elu";
  static constexpr bool kKeepsOutput = false;

  template <class V>
  static MARLX_INLINE V forward(V z, V alpha) {
    return select(V(0) < z, z, alpha * negative_expm1(at_most(z, V(0))));
  }
  template <class V>
  static MARLX_INLINE V backward(V z, V grad, V alpha) {
    return select(V(0) < z, grad, grad * alpha * math::exp(z));
  }
};

struct Gelu {
  static constexpr const char* kName = "gelu";
  static constexpr bool kKeepsOutput = false;

  template <class V>
  static MARLX_INLINE V forward(V z, V) {
    return z * normal_cdf(z);
  }
  template <class V>
  static MARLX_INLINE V backward(V z, V grad, V) {
    constexpr double kInverseRootTwoPi = 0.3989422804014327;
    return grad * (normal_cdf(z) + z * (gaussian(z) * V(kInverseRootTwoPi)));
  }
};

// GELU(approximate="tanh"), through (1 + tanh(u)) / 2 = sigmoid(2u).
struct GeluTanh {
  static constexpr const char* kName = "gelu_tanh";
  static constexpr bool kKeepsOutput = false;
  static constexpr double kLinear = 1.5957691216057308, kCubic = 0.044715 * kLinear;

  template <class V>
  static MARLX_INLINE V gate(V z) {
    return sigmoid(z * (z * z * V(kCubic) + V(kLinear)));
  }
  template <class V>
  static MARLX_INLINE V forward(V z, V) {
    return z * gate(z);
  }
  template <class V>
  static MARLX_INLINE V backward(V z, V grad, V) {
    const V s = gate(z);
    return grad * (s + z * s * (V(1) - s) * (z * z * V(3 * kCubic) + V(kLinear)));
  }
};

struct Silu {
  static constexpr const char* kName = "silu";
  static constexpr bool kKeepsOutput = false;

  template <class V>
  static MARLX_INLINE V forward(V z, V) {
    return z * sigmoid(z);
  }
  template <class V>
  static MARLX_INLINE V backward(V z, V grad, V) {
    const V s = sigmoid(z);
    return grad * s * (V(1) + z * (V(1) - s));
  }
};

// z * tanh(log(1 + e)) with e = exp(z), where the tanh is n / (n + 2) for n = e * (e + 2).
struct Mish {
  static constexpr const char* kName = "mish";
  static constexpr bool kKeepsOutput = false;

  template <class V>
  static MARLX_INLINE V grow(V z) {
    return math::exp(at_most(z, V(kSaturation<V>)));
  }
  template <class V>
  static MARLX_INLINE V gate(V e) {
    const V n = e * (e + V(2));
    return quotient(n, n + V(2));
  }
  template <class V>
  static MARLX_INLINE V forward(V z, V) {
    return z * gate(grow(z));
  }
  template <class V>
  static MARLX_INLINE V backward(V z, V grad, V) {
    const V e = grow(z), t = gate(e);
    return grad * (t + z * quotient(e, e + V(1)) * (V(1) - t * t));
  }
};

using Activations =
    Choices<Identity, Tanh, Sigmoid, Relu, LeakyRelu, Elu, Gelu, GeluTanh, Silu, Mish>;

// Whether backward starts from that activation's output, and not from its input.
MARLX_INLINE bool keeps_output(int activation) {
  bool keeps = false;
  Activations::visit(activation, [&](auto one) { keeps = one.kKeepsOutput; });
  return keeps;
}

}  // namespace marlx::math

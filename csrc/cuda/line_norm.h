// LayerNorm of one line, by one warp.
#pragma once

#include <math.h>

#include "core/mlp.h"
#include "cuda/elements.h"
#include "cuda/lines.h"
#include "math/norm.h"

namespace marlx::cuda {

// Calls visitor(feature, count) over one line, shared out among a warp's lanes.
template <class Visitor>
MARLX_DEVICE void across_warp(int features, Visitor visitor) {
  MARLX_NO_UNROLL
  for (int f = thread_index() % kWarpSize * kQuad; f < features; f += kWarpSize * kQuad) {
    visitor(f, quad_count(f, features));
  }
}

template <class P>
class LineNorm {
  using T = typename P::Element;
  using Sum = typename P::Sum;

 public:
  MARLX_DEVICE LineNorm(const Layer& layer, const Group& group, const T* z)
      : z_(z),
        weight_(layer.norm_weight.at<T>(group.ensemble, group.set)),
        bias_(layer.norm_bias.at<T>(group.ensemble, group.set)) {
    const int features = static_cast<int>(layer.out);
    Sum total = 0, squares = 0;
    across_warp(features, [&](int f, int count) { total += sum_of(load_quad(z + f, count)); });
    mean_ = warp_sum(total) / features;
    across_warp(features, [&](int f, int count) {
      const Quad<Sum> quad = normalized(f, count);
      squares += sum_of(times(quad, quad));
    });
    scale = 1 / sqrt(warp_sum(squares) / features + static_cast<Sum>(layer.norm_eps));
  }

  // Zero beyond `count`.
  MARLX_DEVICE Quad<Sum> normalized(int f, int count) const {
    Quad<Sum> quad = load_quad(z_ + f, count);
    MARLX_UNROLL
    for (int i = 0; i < kQuad; ++i)
      quad[i] = i < count ? math::normalize(quad[i], mean_, scale) : 0;
    return quad;
  }

  MARLX_DEVICE Quad<Sum> weighted(Quad<Sum> quad, int f, int count) const {
    return weight_ ? times(quad, load_quad(weight_ + f, count)) : quad;
  }

  MARLX_DEVICE Quad<Sum> output(const Quad<Sum>& normalized, int f, int count) const {
    Quad<Sum> quad = weighted(normalized, f, count);
    if (bias_) add_to(quad, load_quad(bias_ + f, count));
    return quad;
  }

  Sum scale = 1;

 private:
  const T *z_, *weight_, *bias_;
  Sum mean_ = 0;
};

}  // namespace marlx::cuda

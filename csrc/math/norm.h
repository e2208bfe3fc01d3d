// What LayerNorm, RMSNorm and BatchNorm do to one value, once their statistics are known.
#pragma once

#include "math/lane.h"

namespace marlx::math {

// `scale` is 1 / sqrt(variance + eps). RMSNorm's mean is zero.
template <class V>
MARLX_INLINE V normalize(V x, V mean, V scale) {
  return (x - mean) * scale;
}

// The gradient of x from `grad`, that of its normalized value. `offset` is the mean of `grad` and
// `slope` that of `grad * normalized`, over the values that gave the statistics.
template <class V>
MARLX_INLINE V normalize_backward(V grad, V normalized, V offset, V slope, V scale) {
  return (grad - offset - normalized * slope) * scale;
}

}  // namespace marlx::math

// A chain of layers over a team, forward or backward.
#pragma once

#include "core/team.h"

namespace marlx {

// A linear map, then an optional LayerNorm, then an activation.
struct Layer {
  Index in = 0, out = 0;
  Parameter weight, bias, norm_weight, norm_bias;
  bool has_norm = false;
  int activation = 0;  // position in math::Activations; 0 is the identity
  double alpha = 0, norm_eps = 0;

  MARLX_INLINE bool is_linear() const { return !has_norm && activation == 0; }
};

// Written tensors overlap nothing else. `saved` is float64 for float64 and float32 otherwise; the
// other tensors have `dtype`.
struct MlpProblem {
  // Keeps the problem within CUDA's 4 KiB of kernel arguments. Python splits deeper chains.
  static constexpr int kMaxLayers = 8;

  Dtype dtype = Dtype::kFloat32;
  Team team;
  int depth = 0;
  Layer layers[kMaxLayers];

  Batch x;
  Batch y;   // forward writes it; contiguous
  Batch dy;  // backward reads it
  Batch dx;  // backward writes it, if present; contiguous, and per agent even if x is broadcast

  // team.total_rows() * saved_per_row() elements, in a layout of the backend's choice. Forward
  // fills it, if present, for backward to read.
  void* saved = nullptr;

  // One value for each output of each layer, except a last layer that is only linear.
  MARLX_INLINE Index saved_per_row() const {
    Index total = 0;
    for (int l = 0; l < depth; ++l) total += is_saved(l) ? layers[l].out : 0;
    return total;
  }
  MARLX_INLINE bool is_saved(int l) const { return l + 1 < depth || !layers[l].is_linear(); }
};

}  // namespace marlx

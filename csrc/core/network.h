// Stages that are wired into any graph without cycles, over a team, forward or backward.
#pragma once

#include "core/team.h"

namespace marlx {

// One axis of a convolution.
struct Sliding {
  Index inputs, outputs;  // pixels
  Index kernel, stride, padding;
};

// For each row of each agent, a stage's result is a matrix of `lines` x `width`. The lines are a
// set's entities or an image's pixels; a plain row has one. marlx/_ops/stages.py defines the kinds.
struct Stage {
  enum Kind : int {
    kInput,
    kLinear,
    kConvolution,
    kActivation,
    kDropout,
    kNorm,
    kBatchNorm,
    kAdd,
    kMultiply,
    kConcat,
    kSlice,
    kPool,
    kAttention,
    kKinds
  };
  static constexpr int kMaxSources = 4;
  static constexpr Parameter kAbsent{};

  Kind kind = kInput;
  int source_count = 0;
  int sources[kMaxSources] = {};  // earlier stages
  Index lines = 1, width = 0;
  const Parameter *weight = &kAbsent, *bias = &kAbsent;

  struct Activation {
    int code;  // position in math::Activations
    double alpha;
    bool keeps_output;  // math::keeps_output(code)
  };
  struct Norm {
    bool centers;  // LayerNorm does, and RMSNorm does not
    double eps;    // if negative, the epsilon of the type that is computed in
  };
  struct BatchNorm {
    const Parameter *mean, *variance;
    // Whether those are the statistics of the source, which is an input. Its gradient then takes
    // that into account, and needs those of the weight and the bias.
    bool is_of_batch;
    double eps;
  };
  struct Attention {
    Index heads;
    bool mask_replaces;    // the scores where it is not zero; otherwise it is added to them
    bool may_see_nothing;  // then a query whose scores are all -infinity gets zeros, and not NaN
    double scale, dropout;
  };
  struct Convolution {
    Sliding down, across;
  };
  union {
    Activation activation;
    double dropout;
    Norm norm;
    BatchNorm batch_norm;
    Index first_feature = 0;  // of a slice
    bool averages;            // a pool
    Attention attention;
    Convolution convolution;
  };

  // NetworkProblem::connect fills these.
  int users = 0, last_user = -1;
  Index saved_offset = -1;  // among a row's saved values, or -1

  MARLX_INLINE bool has_product() const { return kind == kLinear || kind == kConvolution; }

  // Whether its result may overwrite its first source.
  MARLX_INLINE bool keeps_places() const { return kind >= kActivation && kind <= kMultiply; }

  MARLX_INLINE bool backward_needs_result() const {
    return kind == kActivation && activation.keeps_output;
  }
  MARLX_INLINE bool backward_needs_sources() const {
    if (kind == kActivation) return !backward_needs_result();
    return has_product() || kind == kNorm || kind == kBatchNorm || kind == kMultiply ||
           kind == kAttention;
  }
  // Sums and products of two stages are not, or a whole residual stream would be rebuilt at once.
  MARLX_INLINE bool is_cheap_to_rebuild() const {
    return !has_product() && kind != kAdd && kind != kMultiply && kind != kPool &&
           kind != kAttention;
  }
};

// How many values a linear map or a convolution sums for one of its own.
MARLX_INLINE Index product_depth(const Stage& stage, const Stage& source) {
  if (stage.kind != Stage::kConvolution) return source.width;
  return source.width * stage.convolution.down.kernel * stage.convolution.across.kernel;
}

// The caller's tensors at an input or an output, whose lines are a Batch's steps. Forward writes
// the outputs' values. Backward reads their gradients, where absent means zeros, and writes the
// inputs' that are present, per agent. In a written tensor, lines or features have a stride of 1.
struct Port {
  int stage = 0;
  Batch values, gradient;
};

// The team's masks apply to every port. Otherwise as MlpProblem.
struct NetworkProblem {
  static constexpr int kMaxStages = 48, kMaxPorts = 6;

  Dtype dtype = Dtype::kFloat32;
  Team team;
  Stage* stages = nullptr;  // the inputs come first, in their ports' order
  int stage_count = 0, input_count = 0, output_count = 0;
  Port *inputs = nullptr, *outputs = nullptr;
  Batch random_keys;  // one 64-bit word for each row and agent, if any stage has dropout
  Index saved_per_row = 0;
  void* saved = nullptr;

  // Finds each stage's users, and saves what backward needs and cannot cheaply rebuild.
  MARLX_INLINE void connect() {
    bool is_needed[kMaxStages], is_at_hand[kMaxStages];
    for (int s = 0; s < stage_count; ++s) {
      const Stage& stage = stages[s];
      is_needed[s] = stage.backward_needs_result();
      for (int i = 0; i < stage.source_count; ++i) {
        Stage& source = stages[stage.sources[i]];
        ++source.users, source.last_user = s;
        is_needed[stage.sources[i]] |= stage.backward_needs_sources();
      }
    }
    for (int s = 0; s < stage_count; ++s) {
      Stage& stage = stages[s];
      is_at_hand[s] = stage.is_cheap_to_rebuild();
      for (int i = 0; i < stage.source_count; ++i) is_at_hand[s] &= is_at_hand[stage.sources[i]];
      if (is_at_hand[s] || !is_needed[s]) continue;
      is_at_hand[s] = true;
      stage.saved_offset = saved_per_row;
      saved_per_row += stage.lines * stage.width;
    }
  }
};

}  // namespace marlx

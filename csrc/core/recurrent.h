// One recurrent layer over a team and a whole sequence, forward or backward.
#pragma once

#include "core/team.h"

namespace marlx {

// What a backend saves for backward: each step's kept values, and every `interval` steps the state.
// Backward rebuilds the states in between from the kept values, which takes no matrix product.
struct Checkpoints {
  Index interval;
  // A checkpoint stands in for its step's kept values, which backward then computes again.
  // The first step keeps its values, and has no checkpoint.
  bool replace_kept;

  MARLX_INLINE constexpr Index count(Index steps) const {
    return larger(ceil_div(steps, interval) - replace_kept, 0);
  }
  // Per row and hidden unit.
  MARLX_INLINE constexpr Index saved(Index steps, int kept, int states) const {
    return (steps - replace_kept * count(steps)) * kept + count(steps) * states;
  }
};

// A CPU saves a sixth of the memory for a twentieth of the time; on a GPU the extra product would
// lengthen the chain of dependent steps.
constexpr Checkpoints kCpuCheckpoints{8, true}, kCudaCheckpoints{4, false};

// Step t first restarts the state if t == 0 or is_init[t], and then, if the agent is active,
// applies the cell and outputs the first state. A restart selects: nothing crosses it, not even
// NaN.
//
//                 restarts from                                 writes the outgoing state
//   stored=false  `state` at t == 0 unless is_init[0], else 0   once, after the last step
//   stored=true   state[t]                                      at [t] where t is the last step or
//                                                               is_init[t + 1]; zeros elsewhere
//
// So the state tensors have a step axis only when `stored`. An absent `state` means zeros.
// Written tensors are contiguous, per agent, written in full, and overlap nothing else.
struct RecurrentProblem {
  static constexpr int kMaxStates = 2;

  Dtype dtype = Dtype::kFloat32;
  Team team;     // has no output_mask
  int cell = 0;  // position in math::Cells
  Index steps = 0, in = 0, hidden = 0;
  bool stored = false;

  // [gates * hidden, in], [gates * hidden, hidden] and twice [gates * hidden], in torch's order.
  Parameter weight_ih, weight_hh, bias_ih, bias_hh;

  Batch x, is_init, state[kMaxStates];
  // Only on the CPU, and with no gradient: one value that multiplies the state after each restart.
  Batch state_factor;
  Batch y, state_out[kMaxStates];     // forward writes them
  Batch dy, d_state_out[kMaxStates];  // backward reads them; absent means zeros
  Batch dx, d_state[kMaxStates];      // backward writes those that are present

  // team.total_rows() * hidden * Checkpoints::saved elements; otherwise as in MlpProblem.
  void* saved = nullptr;
};

}  // namespace marlx

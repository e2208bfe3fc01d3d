// What a problem costs, and how its products are therefore run.
#pragma once

#include "core/network.h"
#include "core/recurrent.h"
#include "cpu/matmul.h"
#include "cpu/split.h"
#include "math/cells.h"

namespace marlx::cpu::MARLX_TARGET {

// An activation costs about as much as this many more inputs would.
constexpr Index kActivationCost = 16;

// A row takes as many steps as its products have lines at most.
MARLX_INLINE Work work_of(const NetworkProblem& problem) {
  Work work{1, 0, 0, 0, 0};
  for (int s = problem.input_count; s < problem.stage_count; ++s) {
    if (problem.stages[s].has_product()) work.steps = larger(work.steps, problem.stages[s].lines);
  }
  for (int s = problem.input_count; s < problem.stage_count; ++s) {
    const Stage& stage = problem.stages[s];
    if (!stage.has_product()) continue;
    const Index values =
        stage.lines == work.steps ? stage.width : ceil_div(stage.lines * stage.width, work.steps);
    const Index weights = values * product_depth(stage, problem.stages[stage.sources[0]]);
    work.weights += weights + kActivationCost * values;
    work.serial += kActivationCost * values;
    if (weights <= work.largest) continue;
    work.largest = weights;
    work.panels = stage.kind == Stage::kLinear ? ceil_div(stage.width, kPanelWidth<float>) : 1;
  }
  return work;
}

MARLX_INLINE Work work_of(const RecurrentProblem& problem) {
  Index gates = 0;
  math::Cells::visit(problem.cell, [&](auto cell) { gates = cell.kGates * problem.hidden; });
  const Index in = problem.in, hidden = problem.hidden;
  return {problem.steps, gates * (in + hidden + kActivationCost), gates * kActivationCost,
          gates * (problem.steps == 1 ? larger(in, hidden) : hidden),
          ceil_div(gates, kPanelWidth<float>)};
}

// Such weights come from far away for every tile, so that only taller tiles repay them.
template <class T, class Problem>
MARLX_INLINE bool has_large_weights(const Problem& problem) {
  return work_of(problem).weights * Index{sizeof(T)} > 2 * kCachedBytes;
}

template <class T, class Problem>
MARLX_INLINE Method method_of(const Problem& problem, const Split& split, Arena& arena) {
  const Work work = work_of(problem);
  // Between two steps no other set's weights are used.
  const Index sets = problem.team.ensembles * problem.team.sets;
  const Index competing = work.steps > 1 ? 1 : ceil_div(sets, split.parts());
  const Threads threads = split.product_threads();
  const Index bytes = competing * work.weights * bytes_of(problem.dtype) / threads.count;

  char* wide_blocks =
      has_large_weights<T>(problem) ? arena.take<char>(threads.count * kWideBlockBytes) : nullptr;
  const bool in_pairs = kHasBfloat16Dots && problem.dtype == Dtype::kBfloat16;
  return {in_pairs, threads, bytes > kCachedBytes, wide_blocks};
}

}  // namespace marlx::cpu::MARLX_TARGET

#include "cuda/scan.h"

#include <limits>

namespace marlx::cuda {
namespace {

// Expected of a multiprocessor's 128: with eight sequences, shared memory is the bottleneck.
constexpr Index kFmasPerCycle = 90;
// Of a thread in one phase, apart from the product.
constexpr Index kCellInstructions = 400;
// Crews that keep their weights for several tiles still come in this many waves, since the device
// may hold fewer clusters than its multiprocessors suggest.
constexpr Index kWaves = 4;

class ScanPlanner {
 public:
  ScanPlanner(const Scan& scan, const ScanKernels& kernels, Index phases, const Call& call)
      : scan_(scan),
        kernels_(kernels),
        call_(call),
        hidden_(scan.problem.hidden),
        phases_(phases) {}

  ScanPlan choose() const {
    ScanPlan best;
    Index least = std::numeric_limits<Index>::max();
    for (int units = kWarpUnits; units <= max_panel_units(call_.sum_bytes); units *= 2) {
      const Index panels = ceil_div(hidden_, units);
      for (int crew = 1; crew < 2 * panels; crew *= 2) {
        // Only a cluster needs a power of two.
        const int size =
            crew <= call_.limits.cluster ? crew : static_cast<int>(smaller(crew, panels));
        const ScanPlan plan = fit(units, size);
        if (plan.depth == 0) continue;
        if (const Index time = cycles(plan); time < least) best = plan, least = time;
      }
    }
    return best;
  }

  Grid grid(const ScanPlan& plan) const {
    return plan.crew.grid(ceil_div(scan_.tiles, plan.tiles_per_crew), phases_,
                          plan.units * kScanSequences, shared_bytes(plan));
  }

 private:
  int shared_bytes(const ScanPlan& plan) const { return kernels_.shared_bytes(scan_, plan, call_); }

  // The registers hold one block of the largest size.
  Index resident_blocks(const ScanPlan& plan) const {
    return call_.resident(max_panel_units(call_.sum_bytes) / plan.units, shared_bytes(plan));
  }

  bool fits(const ScanPlan& plan) const {
    // The first test keeps the second one's 32-bit sizes from overflowing.
    return Index{plan.depth} * plan.units * plan.weight_panels <= call_.limits.shared_bytes &&
           shared_bytes(plan) <= call_.limits.shared_bytes;
  }

  // Its depth is 0 if nothing fits.
  ScanPlan fit(int units, int crew) const {
    const auto form_crew = [&](const ScanPlan& plan) {
      return Crew::of(crew, scan_.tiles, resident_blocks(plan), call_.limits);
    };
    ScanPlan plan{units, static_cast<int>(round_up(hidden_, kWarpUnits))};
    plan.weight_panels = static_cast<int>(ceil_div(ceil_div(hidden_, units), crew));
    if (fits(plan) && (plan.crew = form_crew(plan)).meeting != Crew::kAtLaunchEnd) {
      plan.resident = true;
      const Index slots = call_.limits.multiprocessors * resident_blocks(plan);
      plan.tiles_per_crew = larger(1, scan_.tiles * crew / (kWaves * slots));
      return plan;
    }
    plan.weight_panels = 1;
    while (!fits(plan)) {
      if (plan.depth == kWarpUnits) return {};
      plan.depth = static_cast<int>(round_up(plan.depth / 2, kWarpUnits));
    }
    plan.crew = form_crew(plan);
    return plan;
  }

  Index cycles(const ScanPlan& plan) const {
    const Index panels = ceil_div(ceil_div(hidden_, plan.units), plan.crew.size);
    const Index products = (phases_ - 1) * plan.tiles_per_crew * panels;
    const Index weights = scan_.gates * plan.units * round_up(hidden_, kWarpUnits);
    const Index fetched =
        (plan.resident ? panels : products) * weights +
        products * (kernels_.has_vector_per_gate ? scan_.gates : 1) * kScanSequences * hidden_;
    Cost cost;
    cost.busy = products * weights * kScanSequences / (kFmasPerCycle * call_.tensor_speedup) +
                fetched * call_.element_bytes / Cost::kL2BytesPerCycle +
                phases_ * plan.tiles_per_crew * panels * plan.units * kScanSequences *
                    kCellInstructions / Cost::kInstructionsPerCycle;
    cost.waiting = (products * ceil_div(hidden_, plan.depth) + panels) * Cost::kRoundTrip;

    const Index resident = resident_blocks(plan);
    Index blocks = grid(plan).blocks;
    // Multiprocessors come in groups of up to 18, of which large clusters leave some unused.
    if (plan.crew.meeting == Crew::kInCluster && plan.crew.size > 2 * resident) {
      blocks += blocks / 8;
    }
    return plan.crew.meeting_cycles(phases_) + call_.cycles(blocks, resident, cost);
  }

  const Scan& scan_;
  const ScanKernels kernels_;
  const Call& call_;
  const Index hidden_, phases_;
};

// Backward's last phase gives nothing but the gradient of the first state.
Index count_phases(const RecurrentProblem& problem, Direction direction) {
  bool needs_last = direction == Direction::kForward;
  for (const Batch& d_state : problem.d_state) needs_last |= d_state.data != nullptr;
  return problem.steps + needs_last;
}

}  // namespace

void run(Scan& scan, Direction direction, const Call& call) {
  const ScanKernels kernels =
      direction == Direction::kForward ? scan_forward_kernels() : scan_backward_kernels();
  const Index phases = count_phases(scan.problem, direction);
  scan.tiling = Tiling(scan.sequences, kScanSequences);
  scan.tiles = scan.sequences.tiles(kScanSequences);
  const ScanPlanner planner(scan, kernels, phases, call);
  scan.plan = planner.choose();

  const Grid grid = planner.grid(scan.plan);
  const Index at_once = scan.plan.crew.steps_per_launch(phases);
  for (scan.first_phase = 0; scan.first_phase < phases; scan.first_phase += at_once) {
    scan.end_phase = scan.first_phase + at_once;
    kernels.launch(scan, grid, call);
  }
}

}  // namespace marlx::cuda

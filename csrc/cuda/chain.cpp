#include "cuda/chain.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>

namespace marlx::cuda {
namespace {

// Elementwise steps have four quads per thread in flight.
constexpr Index kValuesPerRoundTrip = 16 * kTileThreads;

struct ChainPlan {
  int lines = 0;
  Crew crew = {};
  TileKind tiles[MlpProblem::kMaxLayers] = {};
  Index cycles = std::numeric_limits<Index>::max();
};

// Completes a plan that has its lines. Returns false if most of the crew would have nothing to do.
bool estimate(ChainPlan& plan, int crew, const Chain& chain, Direction direction,
              const Call& call) {
  const Index crews = chain.lines.tiles(plan.lines);
  const Index resident = call.resident(kTileBlocksPerMultiprocessor, kMaxTileSharedBytes);
  plan.crew = Crew::of(crew, crews, resident, call.limits);
  const Index lines = smaller(plan.lines, chain.lines.per_average_group());
  Cost cost{.waiting = Cost::kRoundTrip};
  Index most_tiles = 1;
  for (int s = 0; s < chain.step_count; ++s) {
    const Step& step = chain.steps[s];
    const Layer& layer = chain.layers[step.layer];

    if (step.kind != Step::kProduct) {
      const Index features = step.kind == Step::kGather ? layer.in : layer.out;
      const Index turns = ceil_div(lines * features, kValuesPerRoundTrip);
      cost.waiting += ceil_div(turns, crew) * Cost::kRoundTrip;
      most_tiles = larger(most_tiles, smaller(turns, lines));
      continue;
    }
    const bool forward = direction == Direction::kForward;
    const Index width = forward ? layer.out : layer.in, depth = forward ? layer.in : layer.out;
    const TileKind kind = plan.lines == tile_of(kLargeTile).rows
                              ? cheapest_tile(call, plan.lines, width)
                              : kSmallTile;
    const Tile tile = tile_of(kind);
    const Index tiles = tile.count(lines, width), turns = ceil_div(tiles, crew);
    plan.tiles[step.layer] = kind;
    cost.busy += turns * tile.busy_cycles(call, depth);
    cost.waiting += turns * Cost::kRoundTrip;
    most_tiles = larger(most_tiles, tiles);
  }
  plan.cycles =
      plan.crew.meeting_cycles(chain.step_count) + call.cycles(crews * crew, resident, cost);
  return crew < 2 * most_tiles;
}

ChainPlan choose_plan(const Chain& chain, Direction direction, const Call& call) {
  ChainPlan best;
  for (const TileKind kind : {kSmallTile, kLargeTile}) {
    ChainPlan plan{tile_of(kind).rows};
    for (int crew = 1; estimate(plan, crew, chain, direction, call); crew *= 2) {
      if (plan.cycles < best.cycles) best = plan;
    }
  }
  return best;
}

}  // namespace

void Chain::read_input(const Call& call) {
  input = as_table(lines, x);
  if (input.data) return;
  gathered = call.new_dense(lines.total(), layers[0].in);
  input = as_table(lines, gathered);
  add(Step::kGather, 0);
}

void Chain::add(Step::Kind kind, int layer) {
  steps[step_count++] = {kind, static_cast<std::uint8_t>(layer)};
}

void run(Chain& chain, Direction direction, const Call& call) {
  if (chain.step_count == 0) return;
  for (int l = 0; l < chain.depth; ++l) {
    const Layer& layer = chain.layers[l];
    if (larger(layer.in, layer.out) > kMaxCount) {
      throw std::invalid_argument("weight: expected at most 2^28 rows and columns on CUDA, got " +
                                  std::to_string(layer.out) + " x " + std::to_string(layer.in));
    }
  }
  const ChainPlan plan = choose_plan(chain, direction, call);
  chain.tiling = Tiling(chain.lines, plan.lines);
  chain.crew = plan.crew;
  std::copy_n(plan.tiles, chain.depth, chain.tiles);

  const int at_once = static_cast<int>(plan.crew.steps_per_launch(chain.step_count));
  const auto launch =
      direction == Direction::kForward ? launch_chain_forward : launch_chain_backward;
  for (chain.first_step = 0; chain.first_step < chain.step_count; chain.first_step += at_once) {
    chain.end_step = chain.first_step + at_once;
    launch(chain, call);
  }
}

}  // namespace marlx::cuda

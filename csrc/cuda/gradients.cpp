#include "cuda/gradients.h"

#include <span>

namespace marlx::cuda {
namespace {

// Twice as many blocks as fit the device at once, so that the last ones leave little of it idle.
constexpr Index kWaves = 2;
// In cycles. Shorter ones do not pay for the launch that adds them up.
constexpr Index kShortestSlice = 3 * Cost::kLaunch / 2;

}  // namespace

void Gradients::add_matrix(const Parameter& matrix, const Dense& d_output, Index out,
                           const Table& input, Index in) {
  if (!matrix.gradient) return;
  if (list_.count == GradientJobs::kCapacity) run();
  // Large tiles that are too few to fill the device would be sliced, where small ones need not be.
  const Lines& lines = list_.lines;
  const bool is_small =
      lines.groups() * tile_of(kLargeTile).count(out, in) < call_.limits.multiprocessors &&
      tile_of(kSmallTile).busy_cycles(call_, lines.per_average_group()) <= kShortestSlice;
  const TileKind tile = input.data && !is_small ? cheapest_tile(call_, out, in) : kSmallTile;
  list_.jobs[list_.count++] = {.d_output = d_output,
                               .input = input,
                               .out = static_cast<int>(out),
                               .in = static_cast<int>(in),
                               .gradient = matrix.gradient,
                               .tile = tile,
                               .tiles = tile_of(tile).count(out, in)};
}

void Gradients::add_vector(const Parameter& vector, const Dense& d_output, Index size) {
  add_matrix(vector, d_output, 1, {}, size);
}

void Gradients::run() {
  if (list_.count == 0) return;
  const std::span jobs(list_.jobs, list_.count);
  const Index groups = list_.lines.groups(), lines = list_.lines.per_average_group();
  const auto cycles = [&](const GradientJob& job) {
    return tile_of(job.tile).busy_cycles(call_, lines);
  };
  Index total = 0;
  for (const GradientJob& job : jobs) total += groups * job.tiles * cycles(job);

  const Index slots = kWaves * kTileBlocksPerMultiprocessor * call_.limits.multiprocessors;
  const Index per_slice = larger(kShortestSlice, total / slots);
  // Only the device knows the sizes of unequal sets, and one of them may have nearly all the lines.
  const Index most_lines = list_.lines.team.groups ? list_.lines.total() : lines;

  Index blocks = 0;
  for (GradientJob& job : jobs) {
    job.slices = larger(ceil_div(cycles(job), per_slice), ceil_div(most_lines, kMaxCount));
    if (job.slices > 1) job.partial = call_.new_sums(groups * job.slices * job.size());
    job.end_block = blocks += groups * job.slices * job.tiles;
  }
  launch_gradient_slices(list_, call_);

  blocks = 0;
  for (GradientJob& job : jobs) {
    if (job.partial) blocks += groups * ceil_div(job.size(), kValuesPerAddingBlock);
    job.end_block = blocks;
  }
  if (blocks > 0) launch_slice_adding(list_, call_);
  list_.count = 0;
}

}  // namespace marlx::cuda

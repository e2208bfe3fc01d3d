// The gradients of all of a call's parameters, in one launch. Each is a sum over a group's lines.
// Long sums are cut into slices, which a second launch adds up in a fixed order.
#pragma once

#include "cuda/tiles.h"

namespace marlx::cuda {

// gradient[group] = d_output^T input, [out, in]; or with no input d_output's column sums, [1, in].
struct GradientJob {
  Dense d_output;
  Table input;
  int out, in;
  void* gradient;

  // The plan.
  TileKind tile;
  Index tiles, slices = 1;  // per group
  void* partial = nullptr;  // Sum [groups, slices, out, in], if there are several slices
  Index end_block = 0;      // the jobs' blocks follow each other

  MARLX_INLINE Index size() const { return Index{out} * in; }
};

struct GradientJobs {
  // Keeps the jobs within CUDA's 4 KiB of kernel arguments.
  static constexpr int kCapacity = 24;

  Lines lines;
  int count = 0;
  GradientJob jobs[kCapacity];
};

// Collects jobs, whose operands must have been enqueued. It skips parameters that want no gradient.
class Gradients {
 public:
  Gradients(const Lines& lines, const Call& call) : call_(call) { list_.lines = lines; }

  void add_matrix(const Parameter& matrix, const Dense& d_output, Index out, const Table& input,
                  Index in);
  void add_vector(const Parameter& vector, const Dense& d_output, Index size);
  void run();

 private:
  const Call& call_;
  GradientJobs list_;
};

// A block of the second launch finishes this many values.
constexpr int kValuesPerAddingBlock = 4 * kTileThreads;

void launch_gradient_slices(const GradientJobs& list, const Call& call);
void launch_slice_adding(const GradientJobs& list, const Call& call);

}  // namespace marlx::cuda

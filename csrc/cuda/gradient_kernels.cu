#include "cuda/block_product.h"
#include "cuda/gradients.h"

namespace marlx::cuda {

// This block's job, and its number among that job's blocks.
MARLX_DEVICE const GradientJob& find_job(const GradientJobs& list, Index& block) {
  int j = 0;
  while (list.jobs[j].end_block <= block_index()) ++j;
  block = block_index() - (j == 0 ? 0 : list.jobs[j - 1].end_block);
  return list.jobs[j];
}

// A block computes one tile of one slice of one group's gradient.
template <class P>
struct GradientSlices {
  using T = typename P::Element;
  using Sum = typename P::Sum;
  using Product = BlockProduct<P, Order::kDepthOuter, Order::kDepthOuter>;
  using Arguments = GradientJobs;
  static constexpr int kMaxThreads = kTileThreads, kMinBlocks = kTileBlocksPerMultiprocessor;

  static MARLX_DEVICE void run(const GradientJobs& list) {
    Index block;
    const GradientJob& job = find_job(list, block);
    const Tile tile = tile_of(job.tile);
    const Index which = block % job.tiles, part = block / job.tiles;
    const int across = (job.in + tile.columns - 1) / tile.columns;
    const int out = static_cast<int>(which / across) * tile.rows;
    const int in = static_cast<int>(which % across) * tile.columns;
    const Index number = part / job.slices, sets = list.lines.team.sets;
    const Group group = list.lines.group(number / sets, number % sets);
    constexpr int kDeepestStep = 16;  // of a warp's product: only the last slice ends within one
    const Index per_slice = round_up(ceil_div(group.lines, job.slices), kDeepestStep);
    const Index first = smaller(part % job.slices * per_slice, group.lines);
    const int lines = static_cast<int>(smaller(per_slice, group.lines - first));

    const T* d_output = job.d_output.at<T>(group.first_line + first);
    const Table& input = job.input;
    const TileSums<Sum> sums =
        input.data
            ? Product::run(
                  job.tile, {d_output + out, job.d_output.pitch, 1, lines, job.out - out},
                  {input.at<T>(group, first, in), input.line, input.feature, lines, job.in - in})
            : sum_columns({d_output + in, job.d_output.pitch, 1, lines, job.in - in});

    const int column = sums.own_column(), count = quad_count(in + column, job.in);
    const int rows = count > 0 ? least(sums.rows, job.out - out) : 0;
    MARLX_NO_UNROLL
    for (int row = sums.first_row(); row < rows; row += sums.row_stride()) {
      const Index offset = (part * job.out + out + row) * job.in + in + column;
      const Quad<Sum> quad = sums.quad(row, column);
      if (job.partial) {
        store_quad(static_cast<Sum*>(job.partial) + offset, count, quad);
      } else {
        store_quad(static_cast<T*>(job.gradient) + offset, count, quad);
      }
    }
  }

  // Over as many columns as the small tile has.
  static MARLX_DEVICE TileSums<Sum> sum_columns(const Matrix<T>& matrix) {
    constexpr int kColumns = tile_of(kSmallTile).columns;
    const TileSums<Sum> sums{kTileThreads * kQuad / kColumns, 1, kColumns};
    const int slice = sums.first_row(), column = sums.own_column();
    const int count = quad_count(column, matrix.columns);
    Quad<Sum> total{};
    for_each_fetched(
        slice, count > 0 ? matrix.rows : 0, sums.slices,
        [&](int row) { return fetch_quad(matrix.data + row * matrix.row_stride + column, count); },
        [&](int, const Quad<T>& quad) { add_to(total, widen(quad)); });
    *reinterpret_cast<Quad<Sum>*>(sums.at(slice, 0, column)) = total;
    sync_block();
    return sums;
  }
};

template <class T>
struct SliceAdding {
  using Sum = SumOf<T>;
  using Arguments = GradientJobs;
  static constexpr int kMaxThreads = kValuesPerAddingBlock / kQuad, kMinBlocks = 1;

  static MARLX_DEVICE void run(const GradientJobs& list) {
    Index block;
    const GradientJob& job = find_job(list, block);
    const Index size = job.size(), per_group = ceil_div(size, kValuesPerAddingBlock);
    const Index group = block / per_group;
    const Index offset = block % per_group * kValuesPerAddingBlock + thread_index() * kQuad;
    if (offset >= size) return;
    const int count = static_cast<int>(smaller(kQuad, size - offset));
    const Sum* partial = static_cast<const Sum*>(job.partial) + group * job.slices * size + offset;
    Quad<Sum> total{};
    for_each_fetched<Index>(
        0, job.slices, 1, [&](Index slice) { return fetch_quad(partial + slice * size, count); },
        [&](Index, const Quad<Sum>& quad) { add_to(total, quad); });
    store_quad(static_cast<T*>(job.gradient) + group * size + offset, count, total);
  }
};

void launch_gradient_slices(const GradientJobs& list, const Call& call) {
  call.with_precision([&](auto precision) {
    using Kernel = GradientSlices<decltype(precision)>;
    const Grid grid{list.jobs[list.count - 1].end_block, kTileThreads,
                    Kernel::Product::kSharedBytes};
    launch<Kernel>(list, grid, call.context);
  });
}

void launch_slice_adding(const GradientJobs& list, const Call& call) {
  call.with_precision([&](auto precision) {
    using Kernel = SliceAdding<typename decltype(precision)::Element>;
    launch<Kernel>(list, {list.jobs[list.count - 1].end_block, Kernel::kMaxThreads}, call.context);
  });
}

}  // namespace marlx::cuda

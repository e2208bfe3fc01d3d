// A block's product of two matrices in global memory, of any depth.
#pragma once

#include "cuda/stage.h"
#include "cuda/tiles.h"
#include "cuda/warp_product.h"

namespace marlx::cuda {

// A tile's results in shared memory, as `slices` partial sums [slices][rows][pitch]. Epilogues read
// them in a short loop, which serves every tile and precision and writes whole lines.
template <class Sum>
struct TileSums {
  int slices, rows, columns;

  // The padding spreads the rows that a warp writes at once over the banks.
  MARLX_INLINE constexpr int pitch() const { return columns + 8; }
  MARLX_INLINE constexpr int bytes() const { return slices * rows * pitch() * sizeof(Sum); }
  MARLX_DEVICE Sum* at(int slice, int row, int column) const {
    return reinterpret_cast<Sum*>(shared_memory()) + (slice * rows + row) * pitch() + column;
  }

  // A thread's share is one quad of columns, in every row_stride()-th row.
  MARLX_DEVICE int own_column() const { return thread_index() % (columns / kQuad) * kQuad; }
  MARLX_DEVICE int first_row() const { return thread_index() / (columns / kQuad); }
  MARLX_DEVICE int row_stride() const { return kTileThreads / (columns / kQuad); }

  MARLX_DEVICE Quad<Sum> quad(int row, int column) const {
    Quad<Sum> total = *reinterpret_cast<const Quad<Sum>*>(at(0, row, column));
    MARLX_NO_UNROLL
    for (int slice = 1; slice < slices; ++slice) {
      add_to(total, *reinterpret_cast<const Quad<Sum>*>(at(slice, row, column)));
    }
    return total;
  }
};

template <class P, TileKind kKind, Order kOrderA, Order kOrderB>
class TileProduct {
  using T = typename P::Element;
  using Sum = typename P::Sum;
  using A = Operand<P, kOrderA>;
  using B = Operand<P, kOrderB>;

  static constexpr int kRows = tile_of(kKind).rows, kColumns = tile_of(kKind).columns;
  static constexpr int kWarpRows = tile_of(kKind).warp_rows;
  static constexpr int kWarpColumns = tile_of(kKind).warp_columns;
  static constexpr int kDepthWarps = tile_of(kKind).depth_warps();
  static constexpr int kDepth = tile_of(kKind).depth_bytes / sizeof(T);
  static constexpr int kStages = tile_of(kKind).stages;
  static constexpr int kSizeA = A::elements_for(kRows, kDepth);
  static constexpr int kStageSize = kSizeA + B::elements_for(kColumns, kDepth);
  using Warp = WarpProduct<P, kWarpRows, kWarpColumns, kOrderA, kOrderB>;

  static MARLX_DEVICE A a_in(int stage) {
    return {reinterpret_cast<T*>(shared_memory()) + stage * kStageSize,
            A::pitch_for(kRows, kDepth)};
  }
  static MARLX_DEVICE B b_in(int stage) {
    return {a_in(stage).data + kSizeA, B::pitch_for(kColumns, kDepth)};
  }

  // Fetches the next stage of a matrix, and cuts that off.
  template <int kSize, Order kOrder>
  static MARLX_DEVICE void feed(Operand<P, kOrder> to, Matrix<T>& from, bool is_made_of_chunks) {
    constexpr bool kInner = kOrder == Order::kDepthInner;
    constexpr int kHeight = kInner ? kSize : kDepth, kWidth = kInner ? kDepth : kSize;
    if (is_made_of_chunks) {
      stage_chunks<kTileThreads, kHeight, kWidth>(to.data, to.pitch, from);
    } else {
      stage<T>({to.data, kHeight, kWidth, to.pitch}, from, thread_index(), kTileThreads);
    }
    from.data += kDepth * (kInner ? from.column_stride : from.row_stride);
    (kInner ? from.columns : from.rows) -= kDepth;
  }

 public:
  // The sums take the place of the stages.
  static constexpr int kSharedBytes =
      larger(kStages * kStageSize * sizeof(T), TileSums<Sum>{kDepthWarps, kRows, kColumns}.bytes());

  static MARLX_DEVICE TileSums<Sum> run(Matrix<T> a, Matrix<T> b) {
    const int warp = thread_index() / kWarpSize, slice = warp % kDepthWarps;
    const int column = warp / kDepthWarps % (kColumns / kWarpColumns) * kWarpColumns;
    const int row = warp / kDepthWarps / (kColumns / kWarpColumns) * kWarpRows;
    const int depth = A::kInner ? a.columns : a.rows;
    const bool a_has_chunks = a.is_made_of_chunks(), b_has_chunks = b.is_made_of_chunks();
    constexpr int kAhead = (kStages - 1) * kDepth;

    Warp product;
    // The turns before k = 0 only fill the pipeline. Each refills the stage that the last one read.
    int free = 0;
    MARLX_NO_UNROLL
    for (int k = -kAhead; k < depth; k += kDepth) {
      if (k >= 0) {
        wait_for_copies<kStages - 2>();
        sync_block();
      }
      if (k + kAhead < depth) {
        feed<kRows>(a_in(free), a, a_has_chunks);
        feed<kColumns>(b_in(free), b, b_has_chunks);
      }
      commit_copies();
      const int ready = free = free + 1 == kStages ? 0 : free + 1;
      const int end = k < 0 ? 0 : least(kDepth, depth - k);
      MARLX_NO_UNROLL
      for (int inner = slice * Warp::kDepth; inner < end; inner += kDepthWarps * Warp::kDepth) {
        product.step(a_in(ready).from(row, inner), b_in(ready).from(column, inner));
      }
    }
    sync_block();
    const TileSums<Sum> sums{kDepthWarps, kRows, kColumns};
    product.finish([&](int i, int j, Sum sum) { *sums.at(slice, row + i, column + j) = sum; });
    sync_block();
    return sums;
  }
};

// The matrices are given as they are stored, from the tile's corner on. A barrier must lie between
// reading the sums and the next product.
template <class P, Order kOrderA, Order kOrderB>
struct BlockProduct {
  using T = typename P::Element;
  using Small = TileProduct<P, kSmallTile, kOrderA, kOrderB>;
  using Large = std::conditional_t<has_large_tile(sizeof(typename P::Sum)),
                                   TileProduct<P, kLargeTile, kOrderA, kOrderB>, Small>;
  static constexpr int kSharedBytes = larger(Large::kSharedBytes, Small::kSharedBytes);

  static MARLX_DEVICE auto run(TileKind kind, const Matrix<T>& a, const Matrix<T>& b) {
    if constexpr (!std::is_same_v<Large, Small>) {
      if (kind == kLargeTile) return Large::run(a, b);
    }
    return Small::run(a, b);
  }
};

}  // namespace marlx::cuda

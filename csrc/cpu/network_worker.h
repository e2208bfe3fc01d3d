// What a network's two directions share: the tile's size, the weights, and each stage's result.
// `saved` holds the stages one after another, each as [total rows, lines, width] in the split's
// order.
#pragma once

#include <new>

#include "cpu/attention.h"
#include "cpu/convolution.h"
#include "cpu/norms.h"
#include "cpu/tile_pool.h"
#include "cpu/workers.h"

namespace marlx::cpu::MARLX_TARGET {

// A direction's pass runs once as a rehearsal, with no tile, which only takes and releases scratch.
template <class T>
class NetworkWorker {
 protected:
  // A tile's [rows * lines, width], and the scratch that it owns, if any.
  struct Matrix {
    Rows<T> rows;
    int slot;
  };
  static constexpr Matrix kNoMatrix{{}, -2};
  static constexpr int kMaxStages = NetworkProblem::kMaxStages;

  // What a stage keeps from tile to tile.
  struct State {
    State() {}

    T* packed;
    SetVector<T> weight, bias, mean, variance;
    T *means, *scales;
    union {
      Convolution<T> convolution;
      Attention<T> attention;
    };
  };

  NetworkWorker(const NetworkProblem& problem, const Split& split, Arena& arena, bool is_forward)
      : problem(problem),
        team(problem.team),
        stages(problem.stages),
        method(method_of<T>(problem, split, arena)),
        is_forward(is_forward) {
    for (int s = 0; s < problem.stage_count; ++s) {
      const Stage& stage = stages[s];
      has_images_ |= stage.kind == Stage::kConvolution;
      bool& wants = wants_gradient[s];
      wants = s < problem.input_count ? problem.inputs[s].gradient.data != nullptr
                                      : stage.weight->gradient || stage.bias->gradient;
      for (int i = 0; i < stage.source_count; ++i) wants |= wants_gradient[stage.sources[i]];
    }
    tile_rows = choose_tile_rows(split);
    states = arena.take<State>(problem.stage_count);
    Index packing_room = split.longest_run() < kLeastPackedTiles * tile_rows ? 0 : kMostPackedBytes;
    for (int s = problem.input_count; s < problem.stage_count; ++s) {
      State measured;
      set_up(states ? *new (states + s) State : measured, s, packing_room, arena);
    }
  }

  void select_weights(const Run& run) {
    for (int s = problem.input_count; s < problem.stage_count; ++s) {
      select_vectors(run, s);
      if (states[s].packed) {
        const auto [rows, columns, depth] = extent(s, tile_rows);
        pack(states[s].packed, weight(run, s), depth, columns, method);
      } else if (stages[s].kind == Stage::kConvolution) {
        const StoredMatrix stored(*stages[s].weight, problem.dtype, run.ensemble, run.set);
        states[s].convolution.select_weights(stored, method);
      }
    }
  }

  void select_vectors(const Run& run, int s) {
    State& state = states[s];
    state.weight.select(run.ensemble, run.set), state.bias.select(run.ensemble, run.set);
    if (stages[s].kind != Stage::kBatchNorm) return;
    state.mean.select(run.ensemble, run.set), state.variance.select(run.ensemble, run.set);
    const T eps = static_cast<T>(stages[s].batch_norm.eps);
    for (Index f = 0; f < stages[s].width; ++f) {
      state.scales[f] = 1 / square_root(state.variance.data()[f] + eps);
    }
  }

  Matrix new_matrix(int s) {
    const Stage& stage = stages[s];
    // Lines with no gaps suit the activations, unless they are long or would compete for cache
    // sets.
    const Index bytes = stage.width * sizeof(T);
    const bool is_dense = has_images_ || (bytes < 1024 && bytes % 256 != 0);
    const Index stride = is_dense ? stage.width : padded<T>(stage.width);
    const int slot =
        pool.take(tile_rows * stage.lines * stride + kLanes<T>);  // for whole registers
    return {{pool[slot], stride}, slot};
  }
  static bool exists(const Matrix& matrix) { return matrix.slot != kNoMatrix.slot; }
  void release(Matrix& matrix) { pool.release(matrix.slot), matrix = kNoMatrix; }

  Area area(int s) const { return {tile->count * stages[s].lines, stages[s].width}; }

  Matrix saved(int s) const {
    if (!tile) return {{}, -1};
    const Stage& stage = stages[s];
    T* data = static_cast<T*>(problem.saved) + team.total_rows() * stage.saved_offset;
    return {Rows<T>{data, stage.width}.from(tile->first * stage.lines), -1};
  }

  // How far apart a port's lines lie, if the stage can use them there; else zero.
  Index stride_in_place(int s, const Batch& batch, const Batch& mask) const {
    const bool suits =
        !has_images_ && stages[s].lines == 1 && stages[s].width >= kLeastInPlaceWidth;
    return suits ? RowTile::stride_in_place(team, batch, mask) : 0;
  }
  // kNoMatrix unless a result can be written where it belongs.
  Matrix result_in_place(int s, const Batch& batch, const Batch& mask) const {
    const Index stride = is_half(problem.dtype) ? 0 : stride_in_place(s, batch, mask);
    if (!stride) return kNoMatrix;
    return {tile ? tile->in_place<T>(batch, stride) : Rows<T>{}, -1};
  }

  // Only a product takes an input that is still in half precision.
  Matrix read_input(int s) {
    const Stage& stage = stages[s];
    const Batch& x = problem.inputs[s].values;
    bool copies = is_half(problem.dtype);
    if (stage.users == 1 && stages[stage.last_user].kind == Stage::kConvolution && !copies) {
      const bool is_dense =
          x.feature == 1 ? x.step == stage.width : x.feature == stage.lines && x.step == 1;
      if (is_dense) return {{}, -1};  // `with_images` finds them
    }
    if (stage.users == 1 && stages[stage.last_user].kind == Stage::kLinear) {
      const bool copy_repays = stages[stage.last_user].width > kMostInPlaceOutputs &&
                               tile_rows * stage.width * Index{sizeof(T)} <= kCachedBytes;
      // A product converts its right operand as it packs it, but its left one only to pairs.
      const bool needs_widening = is_forward && (!method.in_pairs || tile_rows < kLeastForPairs);
      copies = is_half(problem.dtype) ? needs_widening : copy_repays && !method.in_pairs;
    }
    if (const Index stride = copies ? 0 : stride_in_place(s, x, team.input_mask)) {
      return {tile ? tile->in_place<T>(x, stride) : Rows<T>{}, -1};
    }
    return gather(s, x, team.input_mask);
  }
  bool is_read_in_place(int s) const { return s < problem.input_count && results[s].slot < 0; }
  StoredMatrix as_operand(int s) const {
    const Rows<T> rows = results[s].rows;
    return is_read_in_place(s) ? StoredMatrix(rows.data, rows.stride, 1, problem.dtype) : rows;
  }

  Matrix gather(int s, const Batch& batch, const Batch& mask) {
    const Matrix to = new_matrix(s);
    const auto [lines, width] = Area{stages[s].lines, stages[s].width};
    const bool is_dense = lines > 1 && has_images_ && batch.step == width && batch.feature == 1;
    const bool is_planar = lines > 1 && batch.step == 1 && batch.feature == lines;
    const int widened = is_planar && is_half(problem.dtype) ? pool.take(lines * width) : -1;
    pool.release(widened);
    if (!tile) return to;
    if (is_dense) {
      tile->gather<T>({to.rows.data, lines * width}, batch, mask, 0, lines * width);
    } else if (is_planar) {
      for (Index i = 0; i < tile->count; ++i) {
        const T* planes = reinterpret_cast<const T*>(tile->at(batch, i, 0));
        if (widened >= 0) read_stored(pool[widened], planes, problem.dtype, lines * width);
        transpose<T>(to.rows.from(i * lines), {widened >= 0 ? pool[widened] : planes, lines}, width,
                     lines);
      }
    } else {
      for (Index line = 0; line < lines; ++line) {
        tile->gather<T>({to.rows[line], lines * to.rows.stride}, batch, mask, line, width);
      }
    }
    return to;
  }

  // Applies the masks to `from` too.
  void scatter(int s, const Batch& batch, Rows<T> from, const Batch& mask) {
    const auto [lines, width] = Area{stages[s].lines, stages[s].width};
    const bool is_planar = batch.feature != 1;
    const int unrounded = is_planar && is_half(problem.dtype) ? pool.take(lines * width) : -1;
    pool.release(unrounded);
    if (!tile) return;
    if (is_planar) {
      for (Index i = 0; i < tile->count; ++i) {
        T* planes = reinterpret_cast<T*>(tile->at(batch, i, 0));
        transpose<T>({unrounded >= 0 ? pool[unrounded] : planes, lines}, from.from(i * lines),
                     lines, width);
        if (unrounded >= 0) write_stored(planes, problem.dtype, pool[unrounded], lines * width);
      }
    } else if (has_images_) {
      tile->scatter<T>(batch, {from.data, lines * width}, mask, 0, lines * width);
    } else {
      for (Index line = 0; line < lines; ++line) {
        tile->scatter<T>(batch, {from[line], lines * from.stride}, mask, line, width);
      }
    }
  }

  // Stage s, from its sources' results. Backward calls it only for the cheap ones.
  void compute(int s, Rows<T> to) {
    const Stage& stage = stages[s];
    if (!tile) return;
    const State& state = states[s];
    const auto source = [&](int i) -> Rows<const T> { return results[stage.sources[i]].rows; };
    switch (stage.kind) {
      case Stage::kLinear: {
        Method how = method;
        how.left_is_cold = is_read_in_place(stage.sources[0]);
        return through_weight(Output<T>::with_bias(to, state.bias.data()),
                              as_operand(stage.sources[0]), s, how);
      }
      case Stage::kConvolution:
        return with_images(stage.sources[0], [&](const Images<T>& images) {
          state.convolution.forward(to, images, state.bias.data());
        });
      case Stage::kActivation:
        return activate<T>(stage.activation, area(s), to, source(0));
      case Stage::kDropout:
        return drop_values(s, to, source(0));
      case Stage::kNorm:
        return line_norm(s).forward(area(s), to, source(0));
      case Stage::kBatchNorm:
        return feature_norm(s).forward(area(s), to, source(0));
      case Stage::kAdd:
        return add_values<T>(area(s), to, source(0), source(1));
      case Stage::kMultiply:
        return multiply_values<T>(area(s), to, source(0), source(1),
                                  stages[stage.sources[1]].width);
      case Stage::kConcat:
        for (int i = 0; i < stage.source_count; to.data += stages[stage.sources[i++]].width) {
          copy_values<T>(area(stage.sources[i]), to, source(i));
        }
        return;
      case Stage::kSlice:
        return copy_values<T>(area(s), to, source(0).from(0, stage.first_feature));
      case Stage::kPool:
        return sum_entities(s, to, source(0));
      case Stage::kAttention:
        for (Index i = 0; i < tile->count; ++i) {
          state.attention.forward(to.from(i * stage.lines), attention_operands(s, i),
                                  dropout(s, stage.attention.dropout, i));
        }
        return;
      default:
        return;
    }
  }

  void through_weight(const Output<T>& to, const StoredMatrix& from, int s,
                      const Method& how) const {
    multiply(to, from, {weight(tile->run, s), states[s].packed}, extent(s, tile->count), how);
  }

  // Calls body(stage s's result as Images).
  template <class Body>
  [[gnu::noinline]] void with_images(int s, Body body) const {
    const T* starts[RowTile::kTallRows];
    const bool is_callers = is_read_in_place(s);
    for (Index i = 0; i < tile->count; ++i) {
      starts[i] = is_callers ? reinterpret_cast<const T*>(tile->at(problem.inputs[s].values, i, 0))
                             : results[s].rows[i * stages[s].lines];
    }
    body(Images<T>{starts, tile->count, is_callers && problem.inputs[s].values.feature != 1});
  }

  LineNorm<T> line_norm(int s) const {
    const State& state = states[s];
    return {stages[s].norm, state.weight.data(), state.bias.data(), state.means, state.scales};
  }
  FeatureNorm<T> feature_norm(int s) const {
    const State& state = states[s];
    return {state.weight.data(), state.bias.data(), state.mean.data(), state.scales};
  }

  math::Dropout dropout(int s, double probability, Index i) const {
    return {probability, probability > 0 ? tile->word(problem.random_keys, i) : 0, s};
  }
  void drop_values(int s, Rows<T> to, Rows<const T> from) const {
    const Stage& stage = stages[s];
    for (Index i = 0; i < tile->count; ++i) {
      drop<T>(dropout(s, stage.dropout, i), stage.dropout, {stage.lines, stage.width},
              to.from(i * stage.lines), from.from(i * stage.lines));
    }
  }

  typename Attention<T>::Operands attention_operands(int s, Index i) const {
    const Stage& stage = stages[s];
    const auto row = [&](int which) -> Rows<const T> {
      if (which == stage.source_count) return {};
      const Index lines = stages[stage.sources[which]].lines;
      const Rows<T> rows = results[stage.sources[which]].rows;
      return {rows[i * lines], lines == 1 ? 0 : rows.stride};
    };
    return {row(0), row(1), row(2), row(3)};
  }

  const NetworkProblem& problem;
  const Team& team;
  const Stage* const stages;
  const Method method;
  const bool is_forward;
  Index tile_rows;
  const RowTile* tile = nullptr;
  State* states;
  TilePool<T> pool;
  // In a union, so that only those of the network's stages are ever written.
  union {
    Matrix results[kMaxStages];
  };
  bool wants_gradient[kMaxStages];  // of the stage's result

 private:
  // Tiles are tall enough to repay a pass over the weights, while the few that are live at once
  // still fit a 512 KiB L2 cache.
  static constexpr Index kTileBytes = 96 * 1024, kLeastTileLines = 16 * kTileRows;
  // Beside such weights, the scratch of the tallest tiles is small.
  static constexpr Index kHugeWeightBytes = 4 << 20;
  // Rows of a port this wide are used where they lie. Many outputs read x more quickly from a copy,
  // as long as that stays in the L2 cache.
  static constexpr Index kLeastInPlaceWidth = 64, kMostInPlaceOutputs = 128;
  // Weights that serve this many tiles are packed once, up to this size. Others are packed per
  // tile.
  static constexpr Index kLeastPackedTiles = 3, kMostPackedBytes = 2 << 20;

  Index choose_tile_rows(const Split& split) const {
    Index widest = 0, most_lines = 0, largest = 0;
    for (int s = 0; s < problem.stage_count; ++s) {
      widest = larger(widest, stages[s].width), most_lines = larger(most_lines, stages[s].lines);
      largest = larger(largest, stages[s].lines * stages[s].width);
    }
    const Index run = split.longest_run();
    if (has_images_) {
      const Index fitting = kTileBytes / sizeof(T) / largest;
      return equal_tile_rows(run, smaller(larger(fitting, 1), RowTile::kTallRows));
    }
    const Index fitting = kTileBytes / sizeof(T) / widest / kTileRows * kTileRows;
    Index lines = smaller(larger(fitting, kLeastTileLines), RowTile::kTallRows);
    // Forward's scratch is gone before the gradients come, so it can spare a short run the split.
    const bool is_short = is_forward && 2 * run * most_lines <= 3 * lines;
    if (is_short || has_large_weights<T>(problem)) lines = RowTile::kTallRows;
    if (work_of(problem).weights * Index{sizeof(T)} > kHugeWeightBytes) lines = RowTile::kMostRows;
    return equal_tile_rows(run, most_lines == 1 ? lines : larger(lines / most_lines, 1));
  }

  void set_up(State& state, int s, Index& packing_room, Arena& arena) const {
    const Stage &stage = stages[s], &source = stages[stage.sources[0]];
    const auto vector = [&](const Parameter& parameter) {
      return SetVector<T>(parameter, problem.dtype, stage.width, arena);
    };
    const bool multiplies = is_forward || wants_gradient[stage.sources[0]];
    state.packed = nullptr;
    if (is_forward || !stage.has_product()) state.bias = vector(*stage.bias);
    if (!stage.has_product()) state.weight = vector(*stage.weight);
    if (stage.kind == Stage::kLinear && multiplies && packing_room > 0) {
      const auto [rows, columns, depth] = extent(s, tile_rows);
      const Index bytes = packed_size<T>(depth, columns, method) * sizeof(T);
      // A narrow output is better off with dot products on the weights as they are.
      if (columns < kLanes<T> || bytes > packing_room) return;
      state.packed = arena.take<T>(bytes / sizeof(T));
      packing_room -= bytes;
    } else if (stage.kind == Stage::kConvolution) {
      state.convolution = {stage,
                           source.width,
                           tile_rows,
                           problem.dtype,
                           method,
                           is_forward,
                           !is_forward && multiplies,
                           arena};
    } else if (stage.kind == Stage::kAttention) {
      state.attention = {stage, stages[stage.sources[1]], arena};
    } else if (stage.kind == Stage::kNorm) {
      state.means = arena.take<T>(tile_rows * stage.lines);
      state.scales = arena.take<T>(tile_rows * stage.lines);
    } else if (stage.kind == Stage::kBatchNorm) {
      state.mean = vector(*stage.batch_norm.mean);
      state.variance = vector(*stage.batch_norm.variance);
      state.scales = arena.take<T>(stage.width);
    }
  }

  Extent extent(int s, Index rows) const {
    const Index lines = rows * stages[s].lines;
    const Index out = stages[s].width, in = stages[stages[s].sources[0]].width;
    return is_forward ? Extent{lines, out, in} : Extent{lines, in, out};
  }

  StoredMatrix weight(const Run& run, int s) const {
    const StoredMatrix matrix(*stages[s].weight, problem.dtype, run.ensemble, run.set);
    return is_forward ? matrix.transposed() : matrix;
  }

  void sum_entities(int s, Rows<T> to, Rows<const T> from) const {
    const Index lines = stages[stages[s].sources[0]].lines;
    const T divisor = stages[s].averages ? static_cast<T>(lines) : 1;
    for (Index i = 0; i < tile->count; ++i) {
      across<T, 4>(stages[s].width, [=]<class Span>(Span span) MARLX_INLINE_LAMBDA {
        typename Span::V total(0);
        for (Index line = 0; line < lines; ++line)
          total = total + span.load(from[i * lines + line]);
        span.store(to[i], total / typename Span::V(divisor));
      });
    }
  }

  bool has_images_ = false;
};

}  // namespace marlx::cpu::MARLX_TARGET

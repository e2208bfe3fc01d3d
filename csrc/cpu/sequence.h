// What the recurrent kernel's two directions share: its split, restarts and saved layout.
#pragma once

#include "cpu/workers.h"
#include "math/cells.h"

namespace marlx::cpu::MARLX_TARGET {

// Registers side by side in a cell, whose gates are already independent of each other.
constexpr int kCellVectors = 2;

// Both move kCount values of each hidden unit in `span`, which lie `stride` apart.
template <class Span, class T, class V, int kCount>
MARLX_INLINE void load_each(V (&values)[kCount], Span span, const T* from, Index stride) {
  MARLX_UNROLL
  for (int i = 0; i < kCount; ++i) values[i] = span.load(from + i * stride);
}

template <class Span, class T, class V, int kCount>
MARLX_INLINE void store_each(T* to, Index stride, Span span, const V (&values)[kCount]) {
  MARLX_UNROLL
  for (int i = 0; i < kCount; ++i) span.store(to + i * stride, values[i]);
}

// A row's kept values lie in the order in which the spans use them, a span's side by side.
// They are too many for the caches, so each access also asks for those that come later.
template <class Cell, class Span, class T>
MARLX_INLINE T* kept_of(Span span, T* row) {
  constexpr Index kAheadBytes = 2048;
  T* first = row + span.start * Cell::kKept;
  const auto ahead = reinterpret_cast<std::uintptr_t>(first) + kAheadBytes;
  MARLX_UNROLL
  for (size_t i = 0; i < Cell::kKept * sizeof(typename Span::V); i += kCacheLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + i));
  }
  return first - span.start;
}

// W_hh is used at every step, so it is packed once, unless the sequence is too short to repay it.
constexpr Index kLeastPackedSteps = 4;

enum class Source { kInput, kHidden };

// About `lines` rows x steps, of at least `least_rows` rows if the run has them.
struct Chunk {
  Index lines, least_rows;
};
// For large weights: enough rows to hide each step's fetch of W_hh.
constexpr Chunk kLargeChunk{RowTile::kTallRows, 8 * kTileRows};

// A tile of rows goes through the whole sequence, a chunk of steps at a time. Products that do not
// depend on the state are done once per chunk, on rows x steps lines. In scratch, one row holds
// its states, or its gates, side by side.
template <class T, class Cell>
class SequenceWorker {
 protected:
  // A chunk has a multiple of `step_multiple` steps.
  SequenceWorker(const RecurrentProblem& problem, const Split& split, Arena& arena, Chunk chunk,
                 Index step_multiple)
      : problem(problem),
        team(problem.team),
        method(method_of<T>(problem, split, arena)),
        hidden(problem.hidden),
        gates(Cell::kGates * hidden),
        tile_rows(
            smaller(split.longest_run(), larger(chunk.least_rows, chunk.lines / problem.steps))),
        chunk_steps(
            smaller(problem.steps, round_up(ceil_div(chunk.lines, tile_rows), step_multiple))),
        chunk_lines(tile_rows * chunk_steps),
        input(arena.take_rows<T>(chunk_lines, problem.in)),
        bias_ih_(problem.bias_ih, problem.dtype, gates, arena),
        bias_hh_(problem.bias_hh, problem.dtype, gates, arena) {}

  void select_biases(const Run& run) {
    bias_ih_.select(run.ensemble, run.set);
    bias_hh_.select(run.ensemble, run.set);
  }

  StoredMatrix weight(const Run& run, Source source) const {
    const Parameter& stack = source == Source::kHidden ? problem.weight_hh : problem.weight_ih;
    return {stack, problem.dtype, run.ensemble, run.set};
  }

  // to = from W^T + bias, where `packed` is W^T or null.
  void project(Rows<T> to, Rows<T> from, Index lines, const Run& run, Source source,
               const T* packed = nullptr) const {
    const bool is_hidden = source == Source::kHidden;
    multiply(Output<T>::with_bias(to, (is_hidden ? bias_hh_ : bias_ih_).data()), from,
             {weight(run, source).transposed(), packed},
             {lines, gates, is_hidden ? hidden : problem.in}, method);
  }

  // The kept values of the hidden units in `span`.
  template <class Span, class V>
  static MARLX_INLINE void activate(V (&kept)[Cell::kKept], Span span, const T* from_input,
                                    const T* from_hidden, Index hidden) {
    V input[Cell::kGates], recurrent[Cell::kGates];
    load_each(input, span, from_input, hidden);
    load_each(recurrent, span, from_hidden, hidden);
    Cell::activate(input, recurrent, kept);
  }

  void gather_input(const RowTile& tile, Index first_step, Index steps) {
    for (Index s = 0; s < steps; ++s) {
      tile.gather(input.from(s * tile.count), problem.x, team.input_mask, first_step + s,
                  problem.in);
    }
  }

  bool is_init(const RowTile& tile, Index i, Index step) const {
    return tile.flag(problem.is_init, i, step, false);
  }

  // Whether the state before `step` comes from problem.state.
  bool reads_state(const RowTile& tile, Index i, Index step) const {
    return problem.stored ? step == 0 || is_init(tile, i, step) : step == 0 && !is_init(tile, i, 0);
  }

  // Whether the state after `step` goes to problem.state_out.
  bool writes_state(const RowTile& tile, Index i, Index step) const {
    return step + 1 == problem.steps || (problem.stored && is_init(tile, i, step + 1));
  }

  // What happens to the state before the cell sees it.
  void begin_step(T* state, const RowTile& tile, Index i, Index step) const {
    if (step == 0 || is_init(tile, i, step)) {
      const bool given = reads_state(tile, i, step);
      for (int s = 0; s < Cell::kStates; ++s) {
        tile.read_row(state + s * hidden, given ? problem.state[s] : RowTile::kAbsent, i, step,
                      hidden);
      }
    }
    apply_state_factor(state, tile, i, step);
  }

  // To a state, or to its gradient.
  void apply_state_factor(T* state, const RowTile& tile, Index i, Index step) const {
    if (!problem.state_factor.data) return;
    T factor;
    tile.read_row(&factor, problem.state_factor, i, step, 1);
    if (factor != 1) scale_row<T>(state, state, factor, Cell::kStates * hidden);
  }

  // Copies a row's states to those of `to` that are present, if `due`. If not, a tensor with a
  // step axis gets zeros.
  void emit(const Batch* to, const T* state, bool due, const RowTile& tile, Index i,
            Index step) const {
    if (!due && !problem.stored) return;
    for (int s = 0; s < Cell::kStates; ++s) {
      if (!to[s].data) continue;
      due ? tile.write_row(to[s], i, step, state + s * hidden, hidden)
          : tile.clear_row(to[s], i, step, hidden);
    }
  }

  // As returning the state would, so that single steps give the results of a whole sequence.
  void round_states(Rows<T> states, Index rows) const {
    if (!is_half(problem.dtype)) return;
    for (Index i = 0; i < rows; ++i)
      round_as_stored(states[i], problem.dtype, Cell::kStates * hidden);
  }

  static bool has_checkpoint(Index step) { return step > 0 && step % kInterval == 0; }

  // `saved` holds one weight set after another, each as [steps, rows, values]. So a tile reads and
  // writes long runs of memory, whatever its size. The values are the kept ones or, at a
  // checkpoint, the states before that step and after its restart.
  Rows<T> saved_at(const RowTile& tile, Index step) const {
    if (!problem.saved) return {};
    const auto size_of = [&](Index steps) {
      return hidden * kCpuCheckpoints.saved(steps, Cell::kKept, Cell::kStates);
    };
    const Run& run = tile.run;
    const Index start =
        run.set_begin * size_of(problem.steps) + (run.set_end - run.set_begin) * size_of(step);
    const Rows<T> rows{static_cast<T*>(problem.saved) + start, size_of(step + 1) - size_of(step)};
    return rows.from(tile.first - run.set_begin);
  }

  static constexpr Index kInterval = kCpuCheckpoints.interval;
  static_assert(kCpuCheckpoints.replace_kept);

  const RecurrentProblem& problem;
  const Team& team;
  const Method method;
  const Index hidden, gates, tile_rows, chunk_steps, chunk_lines;
  const Rows<T> input;

 private:
  SetVector<T> bias_ih_, bias_hh_;
};

}  // namespace marlx::cpu::MARLX_TARGET

#include "cpu/kernels.h"
#include "cpu/sequence.h"

namespace marlx::cpu::MARLX_TARGET {
namespace {

// Enough lines to repay packing W_ih for each chunk. Enough rows to hide the streaming of W_hh, and
// few enough to leave it room in the L2 cache.
constexpr Chunk kChunk{12 * kTileRows, 4 * kTileRows};

template <class T, class Cell>
class Forward : SequenceWorker<T, Cell> {
  using Base = SequenceWorker<T, Cell>;
  using Base::problem, Base::hidden, Base::gates, Base::method;

 public:
  Forward(const RecurrentProblem& problem, const Split& split, Arena& arena)
      : Base(problem, split, arena, has_large_weights<T>(problem) ? kLargeChunk : kChunk, 1),
        packed_(problem.steps < kLeastPackedSteps
                    ? nullptr
                    : arena.take<T>(packed_size<T>(hidden, gates, method))),
        from_input_(arena.take_rows<T>(this->chunk_lines, gates)),
        from_hidden_(arena.take_rows<T>(this->tile_rows, gates)),
        state_(arena.take_rows<T>(this->tile_rows, Cell::kStates * hidden)) {}

  void operator()(const Run& run) {
    this->select_biases(run);
    if (packed_)
      pack(packed_, this->weight(run, Source::kHidden).transposed(), hidden, gates, method);
    for_each_tile(problem, run, this->tile_rows, [&](const RowTile& tile) {
      for (Index first = 0; first < problem.steps; first += this->chunk_steps) {
        const Index steps = smaller(this->chunk_steps, problem.steps - first);
        this->gather_input(tile, first, steps);
        this->project(from_input_, this->input, steps * tile.count, run, Source::kInput);
        for (Index step = first; step < first + steps; ++step) {
          for (Index i = 0; i < tile.count; ++i) this->begin_step(state_[i], tile, i, step);
          this->project(from_hidden_, state_, tile.count, run, Source::kHidden, packed_);
          finish_step(tile, step, from_input_.from((step - first) * tile.count));
        }
      }
    });
  }

 private:
  void finish_step(const RowTile& tile, Index step, Rows<T> from_input) {
    Rows<T> kept = this->saved_at(tile, step);
    if (kept.data && Base::has_checkpoint(step)) {
      for (Index i = 0; i < tile.count; ++i) copy_row(kept[i], state_[i], kept.stride);
      kept = {};
    }
    for (Index i = 0; i < tile.count; ++i) {
      tile.prefetch(problem.y, i, step, hidden);
      if (!tile.is_active(i, step)) continue;
      apply_cell(state_[i], kept.from(i).data, from_input[i], from_hidden_[i], hidden);
    }
    this->round_states(state_, tile.count);
    // Apart, since reading a row right after its masked store would stall the next cell.
    for (Index i = 0; i < tile.count; ++i) {
      if (tile.is_active(i, step)) {
        tile.write_row(problem.y, i, step, state_[i], hidden);
      } else {
        tile.clear_row(problem.y, i, step, hidden);
      }
      this->emit(problem.state_out, state_[i], this->writes_state(tile, i, step), tile, i, step);
    }
  }

  static void apply_cell(T* state_row, T* kept_row, const T* from_input, const T* from_hidden,
                         Index hidden) {
    across<T, kCellVectors>(hidden, [=](auto span) MARLX_INLINE_LAMBDA {
      typename decltype(span)::V kept[Cell::kKept], state[Cell::kStates];
      Base::activate(kept, span, from_input, from_hidden, hidden);
      if (kept_row) store_each(kept_of<Cell>(span, kept_row), span.count, span, kept);
      load_each(state, span, state_row, hidden);
      Cell::advance(kept, state);
      store_each(state_row, hidden, span, state);
    });
  }

  T* const packed_;
  const Rows<T> from_input_, from_hidden_, state_;
};

}  // namespace

void recurrent_forward(const RecurrentProblem& problem, const Context& context) {
  with_scalar_type(problem.dtype, [&]<class T>(T) {
    math::Cells::visit(problem.cell,
                       [&]<class Cell>(Cell) { run_forward<Forward<T, Cell>>(problem, context); });
  });
}

}  // namespace marlx::cpu::MARLX_TARGET

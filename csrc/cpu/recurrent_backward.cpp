#include "cpu/kernels.h"
#include "cpu/sequence.h"

namespace marlx::cpu::MARLX_TARGET {
namespace {

// The lines are the depth of each weight-gradient product, which has to repay a pass over that
// gradient.
constexpr Chunk kChunk{16 * kTileRows, 2 * kTileRows};

template <class T, class Cell>
class Backward : SequenceWorker<T, Cell> {
  using Base = SequenceWorker<T, Cell>;
  using Base::problem, Base::hidden, Base::gates, Base::method, Base::kInterval;
  using Share = typename Gradients<T>::Part;

 public:
  Backward(const RecurrentProblem& problem, const Split& split, Arena& arena)
      : Base(problem, split, arena, has_large_weights<T>(problem) ? kLargeChunk : kChunk,
             kInterval),
        packed_(packs(split) ? arena.take<T>(packed_size<T>(gates, hidden, method)) : nullptr),
        before_(arena.take_rows<T>(this->chunk_lines, Cell::kStates * hidden)),
        d_input_(arena.take_rows<T>(this->chunk_lines, gates)),
        d_hidden_(Cell::kAddsProjections ? d_input_ : arena.take_rows<T>(this->chunk_lines, gates)),
        d_state_(arena.take_rows<T>(this->tile_rows, Cell::kStates * hidden)),
        redone_(arena.take_rows<T>(this->chunk_lines / kInterval, Cell::kKept * hidden)),
        incoming_(arena.take<T>(hidden)) {}

  void operator()(const Run& run, Share& share) {
    this->select_biases(run);
    if (packed_) pack(packed_, this->weight(run, Source::kHidden), gates, hidden, method);
    for_each_tile(problem, run, this->tile_rows, [&](const RowTile& tile) {
      for (Index i = 0; i < tile.count; ++i) zero_row(d_state_[i], Cell::kStates * hidden);
      for (Index end = problem.steps; end > 0;) {
        const Index first = (end - 1) / this->chunk_steps * this->chunk_steps;
        redo_checkpoints(tile, first, end);
        replay(tile, first, end);
        for (Index step = end - 1; step >= first; --step) {
          undo_step(tile, step, (step - first) * tile.count);
        }
        const bool is_first = tile.first == run.begin && end == problem.steps;
        finish_chunk(tile, first, end - first, is_first, share);
        end = first;
      }
    });
  }

 private:
  // Packed, W_hh is a tenth quicker to use; it may add a tenth to the memory that forward saved.
  // One that has to be converted would otherwise be packed again at every step.
  bool packs(const Split& split) const {
    if (is_half(problem.dtype) || method.in_pairs) return problem.steps >= kLeastPackedSteps;
    const Index lines = problem.team.total_rows() * problem.steps / split.parts();
    return problem.steps > 1 && lines >= 10 * problem.hidden;
  }

  Rows<T> kept_at(const RowTile& tile, Index step) const {
    if (!Base::has_checkpoint(step)) return this->saved_at(tile, step);
    const Index first = larger(step / this->chunk_steps * this->chunk_steps, kInterval);
    return redone_.from((step - first) / kInterval * tile.count);
  }

  // Fills redone_ with the kept values of the chunk's checkpoints. d_input_ is still free, and
  // lends its rows to their states and projections.
  void redo_checkpoints(const RowTile& tile, Index first, Index end) {
    Index lines = 0;
    for (Index step = larger(first, kInterval); step < end; step += kInterval) {
      const Rows<T> checkpoint = this->saved_at(tile, step);
      tile.gather(this->input.from(lines), problem.x, problem.team.input_mask, step, problem.in);
      for (Index i = 0; i < tile.count; ++i) copy_row(d_input_[lines++], checkpoint[i], hidden);
    }
    if (lines == 0) return;
    const Rows<T> from_input = d_input_.from(lines), from_hidden = d_input_.from(2 * lines);
    this->project(from_input, this->input, lines, tile.run, Source::kInput);
    this->project(from_hidden, d_input_, lines, tile.run, Source::kHidden);
    for (Index i = 0; i < lines; ++i) redo_cell(redone_[i], from_input[i], from_hidden[i], hidden);
  }

  // Fills before_ with the state before each step of the chunk.
  void replay(const RowTile& tile, Index first, Index end) {
    for (Index step = first; step < end; ++step) {
      const Rows<T> to = before_.from((step - first) * tile.count);
      if (step == 0) {
        for (Index i = 0; i < tile.count; ++i) this->begin_step(to[i], tile, i, 0);
        continue;
      }
      if (Base::has_checkpoint(step)) {
        const Rows<T> checkpoint = this->saved_at(tile, step);
        for (Index i = 0; i < tile.count; ++i) copy_row(to[i], checkpoint[i], checkpoint.stride);
        continue;
      }
      const Rows<T> previous = to.from(-tile.count), kept = kept_at(tile, step - 1);
      for (Index i = 0; i < tile.count; ++i) {
        if (tile.is_active(i, step - 1)) {
          advance(to[i], previous[i], kept[i], hidden);
        } else {
          copy_row(to[i], previous[i], Cell::kStates * hidden);
        }
      }
      this->round_states(to, tile.count);
      for (Index i = 0; i < tile.count; ++i) this->begin_step(to[i], tile, i, step);
    }
  }

  // Takes d_state_ from after `step` to before it. The step's lines start at `line`.
  void undo_step(const RowTile& tile, Index step, Index line) {
    const Rows<T> kept = kept_at(tile, step);
    for (Index i = 0; i < tile.count; ++i) {
      if (step > 0) tile.prefetch(problem.dy, i, step - 1, hidden);
      if (this->writes_state(tile, i, step)) {
        for (int s = 0; s < Cell::kStates; ++s) receive(problem.d_state_out[s], s, tile, i, step);
      }
      if (tile.is_active(i, step)) {
        receive(problem.dy, 0, tile, i, step);
        undo_cell(d_state_[i], d_input_[line + i], d_hidden_[line + i], before_[line + i], kept[i],
                  hidden);
      } else {
        zero_row(d_input_[line + i], gates);
        zero_row(d_hidden_[line + i], gates);
        zero_row(before_[line + i], hidden);  // zero times a NaN state would not be zero
      }
    }
    if (step > 0 || problem.d_state[0].data) {
      multiply(Output<T>::adding_if(true, d_state_), d_hidden_.from(line),
               {this->weight(tile.run, Source::kHidden), packed_}, {tile.count, hidden, gates},
               method);
    }
    for (Index i = 0; i < tile.count; ++i) {
      this->apply_state_factor(d_state_[i], tile, i, step);
      const bool restarts = step == 0 || this->is_init(tile, i, step);
      const bool from_given = this->reads_state(tile, i, step);
      if (restarts && !from_given) zero_row(d_state_[i], Cell::kStates * hidden);
      this->emit(problem.d_state, d_state_[i], from_given || step == 0, tile, i, step);
      if (from_given) zero_row(d_state_[i], Cell::kStates * hidden);
    }
  }

  // Adds an output's gradient to that of state s.
  void receive(const Batch& grad, int s, const RowTile& tile, Index i, Index step) {
    if (!grad.data) return;
    const T* from = reinterpret_cast<const T*>(tile.at(grad, i, step));
    if (grad.feature != 1 || is_half(problem.dtype)) {
      tile.read_row(incoming_, grad, i, step, hidden);
      from = incoming_;
    }
    add_row(d_state_[i] + s * hidden, from, hidden);
  }

  void finish_chunk(const RowTile& tile, Index first, Index steps, bool is_first, Share& share) {
    const Index lines = steps * tile.count;
    share.add_columns(problem.bias_ih, d_input_, lines);
    if (Cell::kAddsProjections && problem.bias_ih.gradient) {
      share.repeat_columns(problem.bias_hh, problem.bias_ih);
    } else {
      share.add_columns(problem.bias_hh, d_hidden_, lines);
    }
    share.add_product(problem.weight_hh, is_first, d_hidden_, before_, lines, gates, hidden,
                      method);
    if (problem.weight_ih.gradient) this->gather_input(tile, first, steps);
    share.add_product(problem.weight_ih, is_first, d_input_, this->input, lines, gates, problem.in,
                      method);
    if (!problem.dx.data) return;
    multiply<T>({this->input, {}}, d_input_, {this->weight(tile.run, Source::kInput)},
                {lines, problem.in, gates}, method);
    for (Index s = 0; s < steps; ++s) {
      tile.scatter(problem.dx, this->input.from(s * tile.count), problem.team.input_mask, first + s,
                   problem.in);
    }
  }

  static void redo_cell(T* kept_row, const T* from_input, const T* from_hidden, Index hidden) {
    across<T, kCellVectors>(hidden, [=](auto span) MARLX_INLINE_LAMBDA {
      typename decltype(span)::V kept[Cell::kKept];
      Base::activate(kept, span, from_input, from_hidden, hidden);
      store_each(kept_of<Cell>(span, kept_row), span.count, span, kept);
    });
  }

  static void advance(T* after, const T* before, const T* kept_row, Index hidden) {
    across<T, kCellVectors>(hidden, [=](auto span) MARLX_INLINE_LAMBDA {
      typename decltype(span)::V kept[Cell::kKept], state[Cell::kStates];
      load_each(kept, span, kept_of<Cell>(span, kept_row), span.count);
      load_each(state, span, before, hidden);
      Cell::advance(kept, state);
      store_each(after, hidden, span, state);
    });
  }

  static void undo_cell(T* d_state_row, T* d_input_row, T* d_hidden_row, const T* before_row,
                        const T* kept_row, Index hidden) {
    across<T, kCellVectors>(hidden, [=](auto span) MARLX_INLINE_LAMBDA {
      typename decltype(span)::V kept[Cell::kKept], before[Cell::kStates], d_state[Cell::kStates],
          d_input[Cell::kGates], d_hidden[Cell::kGates];
      load_each(kept, span, kept_of<Cell>(span, kept_row), span.count);
      load_each(before, span, before_row, hidden);
      load_each(d_state, span, d_state_row, hidden);
      Cell::backward(kept, before, d_state, d_input, d_hidden);
      store_each(d_state_row, hidden, span, d_state);
      store_each(d_input_row, hidden, span, d_input);
      if constexpr (!Cell::kAddsProjections) store_each(d_hidden_row, hidden, span, d_hidden);
    });
  }

  T* const packed_;
  const Rows<T> before_, d_input_, d_hidden_, d_state_, redone_;
  T* const incoming_;
};

}  // namespace

void recurrent_backward(const RecurrentProblem& problem, const Context& context) {
  with_scalar_type(problem.dtype, [&]<class T>(T) {
    math::Cells::visit(problem.cell, [&]<class Cell>(Cell) {
      const Index gates = Cell::kGates * problem.hidden;
      run_backward<Backward<T, Cell>, T>(problem, context, [&](Gradients<T>& gradients) {
        gradients.add_matrix(problem.weight_ih, gates * problem.in);
        gradients.add_matrix(problem.weight_hh, gates * problem.hidden);
        gradients.add_vector(problem.bias_ih, gates);
        gradients.add_vector(problem.bias_hh, gates);
      });
    });
  });
}

}  // namespace marlx::cpu::MARLX_TARGET

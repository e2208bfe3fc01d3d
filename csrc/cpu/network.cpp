// Takes each tile of rows through every stage, so that the values between them stay in cache.
#include "cpu/kernels.h"
#include "cpu/network_worker.h"

namespace marlx::cpu::MARLX_TARGET {
namespace {

template <class T>
class Forward : NetworkWorker<T> {
  using Base = NetworkWorker<T>;
  using Base::problem, Base::team, Base::stages, Base::results, Base::tile, Base::exists;
  using typename Base::Matrix;

 public:
  Forward(const NetworkProblem& problem, const Split& split, Arena& arena)
      : Base(problem, split, arena, true) {
    pass();
    this->pool.allocate(arena);
  }

  void operator()(const Run& run) {
    this->select_weights(run);
    for_each_tile(problem, run, this->tile_rows,
                  [&](const RowTile& next) { tile = &next, pass(); });
  }

 private:
  void pass() {
    for (int s = 0; s < problem.stage_count; ++s) {
      const Stage& stage = stages[s];
      const Port* written = nullptr;
      if (stage.kind == Stage::kInput) {
        results[s] = this->read_input(s);
      } else {
        results[s] = place_for(s, written);
        this->compute(s, results[s].rows);
      }
      for (int i = 0; i < stage.source_count; ++i) {
        if (stages[stage.sources[i]].last_user == s) this->release(results[stage.sources[i]]);
      }
      for (const Port* port = problem.outputs; port < problem.outputs + problem.output_count;
           ++port) {
        if (port->stage != s || port == written) continue;
        this->scatter(s, port->values, results[s].rows, team.output_mask);
      }
      if (stage.users == 0) this->release(results[s]);
    }
  }

  // Where it is saved, or returned, or where a source lies that nothing else needs; else scratch.
  Matrix place_for(int s, const Port*& written) {
    const Stage& stage = stages[s];
    if (problem.saved && stage.saved_offset >= 0) return this->saved(s);
    for (int p = 0; p < problem.output_count; ++p) {
      const Port& port = problem.outputs[p];
      if (port.stage != s) continue;
      const Matrix matrix = this->result_in_place(s, port.values, team.output_mask);
      if (exists(matrix)) return written = &port, matrix;
    }
    Matrix& source = results[stage.sources[0]];
    if (!stage.keeps_places() || source.slot < 0 || stages[stage.sources[0]].last_user != s) {
      return this->new_matrix(s);
    }
    const Matrix taken = source;
    source.slot = -1;
    return taken;
  }
};

template <class T>
class Backward : NetworkWorker<T> {
  using Base = NetworkWorker<T>;
  using Base::area, Base::exists, Base::method, Base::new_matrix, Base::pool, Base::release;
  using Base::kNoMatrix, Base::wants_gradient;
  using Base::problem, Base::team, Base::stages, Base::states, Base::results, Base::tile;
  using typename Base::Matrix;
  using Share = typename Gradients<T>::Part;

 public:
  Backward(const NetworkProblem& problem, const Split& split, Arena& arena)
      : Base(problem, split, arena, false) {
    pass();
    pool.allocate(arena);
  }

  void operator()(const Run& run, Share& share) {
    share_ = &share;
    this->select_weights(run);
    for_each_tile(problem, run, this->tile_rows,
                  [&](const RowTile& next) { tile = &next, pass(); });
    for (int s = 0; s < problem.stage_count; ++s) {
      if (stages[s].kind != Stage::kConvolution || !stages[s].weight->gradient) continue;
      states[s].convolution.write_gradient(share.place_of(*stages[s].weight));
    }
  }

 private:
  void pass() {
    for (int s = 0; s < problem.stage_count; ++s) results[s] = grads_[s] = kNoMatrix;
    for (int s = problem.stage_count - 1; s >= 0; --s) {
      const Stage& stage = stages[s];
      for (int p = 0; p < problem.output_count && wants_gradient[s]; ++p) {
        const Port& port = problem.outputs[p];
        if (port.stage != s || !port.gradient.data) continue;
        hand_over(s, this->gather(s, port.gradient, team.output_mask));
      }
      const bool has_own = stage.weight->gradient || stage.bias->gradient ||
                           (stage.kind == Stage::kInput && wants_gradient[s]);
      if (has_own || exists(grads_[s])) undo(s, zero_if_absent(s));
      release(grads_[s]), release(results[s]);
    }
  }

  // Adds to the gradients of the stage's parameters and sources, and may overwrite its own.
  void undo(int s, Rows<T> grad) {
    const Stage& stage = stages[s];
    const int source = stage.sources[0];
    switch (stage.kind) {
      case Stage::kInput:
        if (grads_[s].slot >= 0)
          this->scatter(s, problem.inputs[s].gradient, grad, team.input_mask);
        return;
      case Stage::kLinear:
        return undo_linear(s, grad);
      case Stage::kConvolution:
        return undo_convolution(s, grad);
      case Stage::kActivation: {
        const Rows<const T> kept = result(stage.backward_needs_result() ? s : source);
        if (tile) activate_backward<T>(stage.activation, area(s), grad, kept);
        return pass_on(s, source);
      }
      case Stage::kDropout:
        if (tile) this->drop_values(s, grad, grad);
        return pass_on(s, source);
      case Stage::kNorm:
      case Stage::kBatchNorm:
        return undo_norm(s, grad);
      case Stage::kAdd:
        add_to(stage.sources[1], grad);
        return pass_on(s, source);
      case Stage::kMultiply:
        return undo_multiply(s, grad);
      case Stage::kConcat:
        for (int i = 0; i < stage.source_count; ++i) {
          add_to(stage.sources[i], grad);
          grad = grad.from(0, stages[stage.sources[i]].width);
        }
        return;
      case Stage::kSlice: {
        const Rows<T> part = zero_if_absent(source).from(0, stage.first_feature);
        if (tile) add_values<T>(area(s), part, part, grad);
        return;
      }
      case Stage::kPool:
        return undo_pool(s, grad);
      default:
        return undo_attention(s, grad);
    }
  }

  void undo_linear(int s, Rows<T> grad) {
    const Stage& stage = stages[s];
    const int source = stage.sources[0];
    if (tile) share_->add_columns(*stage.bias, grad, area(s).lines);
    if (wants_gradient[source]) {
      const bool adds = exists(grads_[source]);
      if (!adds && source < problem.input_count && stages[source].users == 1) {
        grads_[source] =
            this->result_in_place(source, problem.inputs[source].gradient, team.input_mask);
      }
      if (!exists(grads_[source])) grads_[source] = new_matrix(source);
      if (tile)
        this->through_weight(Output<T>::adding_if(adds, grads_[source].rows), grad, s, method);
    }
    if (!stage.weight->gradient) return;
    undo_and_rebuild_activation(source);
    result(source);
    if (!tile) return;
    share_->add_product(*stage.weight, tile->first == tile->run.begin, grad,
                        this->as_operand(source), area(s).lines, stage.width, stages[source].width,
                        method);
  }

  // Ahead of its turn, if it has to be rebuilt: the two share the expensive part.
  void undo_and_rebuild_activation(int s) {
    const Stage& stage = stages[s];
    const bool is_rebuilt = stage.saved_offset < 0 && !exists(results[s]);
    if (stage.kind != Stage::kActivation || !is_rebuilt || !exists(grads_[s])) return;
    if (stage.backward_needs_result()) return;
    const Rows<const T> z = result(stage.sources[0]);
    results[s] = new_matrix(s);
    if (tile) activate_backward<T>(stage.activation, area(s), grads_[s].rows, z, results[s].rows);
    pass_on(s, stage.sources[0]);
  }

  void undo_convolution(int s, Rows<T> grad) {
    const Stage& stage = stages[s];
    const int source = stage.sources[0];
    if (tile) share_->add_columns(*stage.bias, grad, area(s).lines);
    if (stage.weight->gradient) result(source);
    if (stage.weight->gradient && tile) {
      this->with_images(source, [&](const Images<T>& images) {
        states[s].convolution.add_to_gradient(grad, images);
      });
    }
    if (!wants_gradient[source]) return;
    T* const d_images = zero_if_absent(source).data;
    const Index depth = product_depth(stage, stages[source]);
    const int patches =
        pool.take(Convolution<T>::patches_size(depth, this->tile_rows * stage.lines));
    if (tile) states[s].convolution.backward(d_images, grad, tile->count, pool[patches], method);
    pool.release(patches);
  }

  void undo_norm(int s, Rows<T> grad) {
    const Stage& stage = stages[s];
    const Rows<const T> x = result(stage.sources[0]);
    const auto undo_with = [&](const auto norm) {
      share_->add_columns(*stage.bias, grad, area(s).lines);
      share_->add_terms(*stage.weight, area(s).lines, [=](Index r, auto span) MARLX_INLINE_LAMBDA {
        return span.load(grad[r]) * norm.normalized(x, r)(span);
      });
      if (wants_gradient[stage.sources[0]]) norm.backward(area(s), grad, x);
    };
    if (tile && stage.kind == Stage::kBatchNorm) {
      undo_with(this->feature_norm(s));
    } else if (tile) {
      // Rebuilding its result has left the statistics.
      const bool is_measured = exists(results[s]) && stage.saved_offset < 0;
      if (!is_measured) this->line_norm(s).forward(area(s), {}, x);
      undo_with(this->line_norm(s));
    }
    pass_on(s, stage.sources[0]);
  }

  void undo_multiply(int s, Rows<T> grad) {
    const int first = stages[s].sources[0], second = stages[s].sources[1];
    if (wants_gradient[second]) {
      const Rows<const T> other = result(first);
      const Matrix product = new_matrix(s);
      if (tile) multiply_values<T>(area(s), product.rows, grad, other, stages[s].width);
      hand_over(second, product);
    }
    if (!wants_gradient[first]) return;
    const Rows<const T> other = result(second);
    if (tile) multiply_values<T>(area(s), grad, grad, other, stages[second].width);
    pass_on(s, first);
  }

  void undo_pool(int s, Rows<T> grad) {
    const int source = stages[s].sources[0];
    const Index lines = stages[source].lines;
    const T factor = stages[s].averages ? 1 / static_cast<T>(lines) : 1;
    const Matrix spread = new_matrix(source);
    for (Index i = 0; tile && i < tile->count; ++i) {
      for (Index line = 0; line < lines; ++line) {
        scale_row<T>(spread.rows[i * lines + line], grad[i], factor, stages[s].width);
      }
    }
    hand_over(source, spread);
  }

  void undo_attention(int s, Rows<T> grad) {
    const Stage& stage = stages[s];
    for (int i = 0; i < stage.source_count; ++i) result(stage.sources[i]);
    const Matrix found[] = {new_matrix(stage.sources[0]), new_matrix(stage.sources[1]),
                            new_matrix(stage.sources[2])};
    for (Index i = 0; tile && i < tile->count; ++i) {
      const Index query = i * stage.lines, key = i * stages[stage.sources[1]].lines;
      states[s].attention.backward(found[0].rows.from(query), found[1].rows.from(key),
                                   found[2].rows.from(key), grad.from(query),
                                   this->attention_operands(s, i),
                                   this->dropout(s, stage.attention.dropout, i));
    }
    for (int i = 0; i < 3; ++i) hand_over(stage.sources[i], found[i]);
  }

  // Read, or rebuilt from what was saved. It lasts until the pass has undone stage s.
  Rows<const T> result(int s) {
    const Stage& stage = stages[s];
    if (exists(results[s])) return results[s].rows;
    if (stage.kind == Stage::kInput) {
      results[s] = this->read_input(s);
    } else if (stage.saved_offset >= 0) {
      results[s] = this->saved(s);
    } else {
      for (int i = 0; i < stage.source_count; ++i) result(stage.sources[i]);
      results[s] = new_matrix(s);
      this->compute(s, results[s].rows);
    }
    return results[s].rows;
  }

  Rows<T> zero_if_absent(int s) {
    if (!exists(grads_[s])) {
      grads_[s] = new_matrix(s);
      if (tile) clear_values(area(s), grads_[s].rows);
    }
    return grads_[s].rows;
  }

  // These three add to the gradient of `source`. The last two take the scratch that they are given.
  void add_to(int source, Rows<const T> grad) {
    if (!wants_gradient[source]) return;
    Matrix& sum = grads_[source];
    const bool adds = exists(sum);
    if (!adds) sum = new_matrix(source);
    if (!tile) return;
    adds ? add_values<T>(area(source), sum.rows, sum.rows, grad)
         : copy_values<T>(area(source), sum.rows, grad);
  }
  void hand_over(int source, Matrix grad) {
    if (wants_gradient[source] && !exists(grads_[source])) return void(grads_[source] = grad);
    add_to(source, grad.rows);
    release(grad);
  }
  void pass_on(int s, int source) { hand_over(source, grads_[s]), grads_[s] = kNoMatrix; }

  Share* share_ = nullptr;
  union {
    Matrix grads_[Base::kMaxStages];
  };
};

// BatchNorm in training. Its last pass has to wait for the parameters' gradients over all rows.
template <class T>
class ThroughStatistics : NetworkWorker<T> {
  using Base = NetworkWorker<T>;
  using Base::problem, Base::team, Base::stages;

 public:
  ThroughStatistics(const NetworkProblem& problem, const Split& split, Arena& arena)
      : Base(problem, split, arena, false) {}

  static bool concerns(const NetworkProblem& problem, const Stage& stage) {
    return stage.kind == Stage::kBatchNorm && stage.batch_norm.is_of_batch &&
           problem.inputs[stage.sources[0]].gradient.data;
  }

  void operator()(const Run& run) {
    for (int s = 0; s < problem.stage_count; ++s) {
      const Stage& stage = stages[s];
      if (!concerns(problem, stage)) continue;
      this->select_vectors(run, s);
      const Port& port = problem.inputs[stage.sources[0]];
      const Index offset = (run.ensemble * team.sets + run.set) * stage.width;
      for_each_tile(problem, run, RowTile::kMostRows, [&](const RowTile& tile) {
        for (Index i = 0; i < tile.count; ++i) {
          this->feature_norm(s).backward_through_statistics(
              reinterpret_cast<T*>(tile.at(port.gradient, i, 0)),
              reinterpret_cast<const T*>(tile.at(port.values, i, 0)), stage.width,
              static_cast<const T*>(stage.weight->gradient) + offset,
              static_cast<const T*>(stage.bias->gradient) + offset, team.rows);
        }
      });
    }
  }
};

}  // namespace

void network_forward(const NetworkProblem& problem, const Context& context) {
  with_scalar_type(problem.dtype, [&]<class T>(T) { run_forward<Forward<T>>(problem, context); });
}

void network_backward(const NetworkProblem& problem, const Context& context) {
  with_scalar_type(problem.dtype, [&]<class T>(T) {
    bool has_statistics = false;
    run_backward<Backward<T>, T>(problem, context, [&](Gradients<T>& gradients) {
      for (int s = 0; s < problem.stage_count; ++s) {
        const Stage& stage = problem.stages[s];
        if (stage.has_product()) {
          const Index depth = product_depth(stage, problem.stages[stage.sources[0]]);
          gradients.add_matrix(*stage.weight, stage.width * depth);
        } else {
          gradients.add_vector(*stage.weight, stage.width);
        }
        gradients.add_vector(*stage.bias, stage.width);
        has_statistics |= ThroughStatistics<T>::concerns(problem, stage);
      }
    });
    if (has_statistics) run_forward<ThroughStatistics<T>>(problem, context);
  });
}

}  // namespace marlx::cpu::MARLX_TARGET

#include "cuda/chain_block.h"

namespace marlx::cuda {

// The gradient of the activation's input z, from z and the activation's output y.
template <class Sum>
MARLX_OUTLINED Quad<Sum> differentiate(int activation, Sum alpha, Quad<Sum> z, Quad<Sum> y,
                                       Quad<Sum> grad) {
  math::Activations::visit(activation, [&](auto kind) {
    MARLX_UNROLL
    for (int i = 0; i < kQuad; ++i) {
      grad[i] = kind.backward(kind.kKeepsOutput ? y[i] : z[i], grad[i], alpha);
    }
  });
  return grad;
}

template <class P>
class ChainBackward : public ChainBlock<P, Direction::kBackward> {
  using Base = ChainBlock<P, Direction::kBackward>;
  using Base::Base, Base::chain_, Base::span, Base::in;
  using T = typename P::Element;
  using Sum = typename P::Sum;

 public:
  static MARLX_DEVICE void run(const Chain& chain) {
    const ChainBackward block(chain);
    block.for_each_step([&](Step step) {
      if (step.kind == Step::kProduct) {
        block.product(step.layer);
      } else if (step.kind == Step::kNorm) {
        block.norm(step.layer);
      } else if (step.kind == Step::kSeed) {
        block.seed(step.layer);
      } else {
        block.gather();
      }
    });
  }

 private:
  MARLX_DEVICE void seed(int l) const {
    const Index stride = chain_.dy.feature;
    this->for_each_quad(
        chain_.layers[l].out,
        [&](int line, int f, int count) {
          return Pack<Quad<T>, 2>{
              fetch_strided(this->notes().lines[line].dy + f * stride, stride, count),
              fetch_kept(l, line, f, count)};
        },
        [&](int line, int f, int count, const Pack<Quad<T>, 2>& fetched) {
          const Batch& mask = chain_.lines.team.output_mask;
          receive(l, line, f, count, this->masked(widen(fetched[0]), mask, line, f, count),
                  fetched[1]);
        });
  }

  MARLX_DEVICE void product(int index) const {
    const auto prefetch_kept = [&](int l, const Portion& portion) {
      const bool starts_panel = portion.count > 0 && portion.column % kPanelSize == 0;
      if (starts_panel && l > 0 && has_bare_activation(chain_.layers[l - 1])) {
        const QuadColumn<T> kept = this->column_of(chain_.layers[l - 1].kept, portion);
        portion.for_each_line([&](int line) { prefetch(kept.at(line)); });
      }
    };
    this->multiply(index, prefetch_kept, [&](int l, const Portion& portion, auto gradient) {
      if (l == 0) {
        portion.for_each_line([&](int line) {
          this->write_result(line, portion.feature, portion.count, gradient(line));
        });
      } else if (const ChainLayer& below = chain_.layers[l - 1]; has_bare_activation(below)) {
        undo_activation(below, portion, gradient);
      } else {
        const QuadColumn<T> d_linear = this->column_of(below.d_linear, portion);
        portion.for_each_line([&](int line) { d_linear.store(line, gradient(line)); });
      }
    });
  }

  // As `receive`, with a loop of their own for the activations that take only a few instructions.
  template <class Gradient>
  MARLX_DEVICE void undo_activation(const ChainLayer& layer, const Portion& portion,
                                    Gradient gradient) const {
    const QuadColumn<T> kept = this->column_of(layer.kept, portion);
    const QuadColumn<T> d_linear = this->column_of(layer.d_linear, portion);
    const Sum alpha = static_cast<Sum>(layer.alpha);
    const auto for_each_kept = [&](auto use) {
      for_each_fetched(
          portion.first, portion.end, portion.stride, [&](int line) { return kept.fetch(line); },
          [&](int line, const Quad<T>& stored) { use(line, widen(stored)); });
    };
    if (layer.keeps_output) {
      math::Activations::visit(layer.activation, [&](auto kind) {
        if constexpr (decltype(kind)::kKeepsOutput) {
          for_each_kept([&](int line, const Quad<Sum>& y) {
            Quad<Sum> grad = gradient(line);
            MARLX_UNROLL
            for (int i = 0; i < kQuad; ++i) grad[i] = kind.backward(y[i], grad[i], alpha);
            d_linear.store(line, grad);
          });
        }
      });
      return;
    }
    const QuadColumn<T> output = this->column_of(layer.output, portion);
    for_each_kept([&](int line, const Quad<Sum>& z) {
      d_linear.store(line, differentiate(layer.activation, alpha, z, z, gradient(line)));
      if (output) output.store(line, activate(layer.activation, alpha, z));
    });
  }

  // With a norm, the activation is part of the norm's step.
  static MARLX_DEVICE bool has_bare_activation(const Layer& layer) {
    return layer.activation && !layer.has_norm;
  }

  MARLX_DEVICE Quad<T> fetch_kept(int l, int line, int f, int count) const {
    const ChainLayer& layer = chain_.layers[l];
    return has_bare_activation(layer) ? fetch_quad(in(layer.kept, line, f), count) : Quad<T>{};
  }

  // Takes the gradient of layer l's output. With a norm, it waits in d_linear for that step.
  MARLX_DEVICE void receive(int l, int line, int f, int count, Quad<Sum> grad,
                            const Quad<T>& stored) const {
    const ChainLayer& layer = chain_.layers[l];
    if (has_bare_activation(layer)) {
      const Sum alpha = static_cast<Sum>(layer.alpha);
      const Quad<Sum> kept = widen(stored);
      grad = differentiate(layer.activation, alpha, kept, kept, grad);
      if (layer.output.data) {
        store_quad(in(layer.output, line, f), count, activate(layer.activation, alpha, kept));
      }
    }
    store_quad(in(layer.d_linear, line, f), count, grad);
  }

  MARLX_DEVICE void norm(int l) const {
    const ChainLayer& layer = chain_.layers[l];
    const Sum alpha = static_cast<Sum>(layer.alpha);
    const int features = static_cast<int>(layer.out);
    this->for_each_line([&](int line) {
      const LineNorm<P> norm(layer, span().group, in(layer.kept, line));
      T* const grads = in(layer.d_linear, line);
      Sum total = 0, along = 0;  // of the normalized values' gradient, and of that times them
      across_warp(features, [&](int f, int count) {
        const Quad<Sum> normalized = norm.normalized(f, count);
        const Quad<Sum> z = norm.output(normalized, f, count);
        const Quad<Sum> y = activate(layer.activation, alpha, z);
        Quad<Sum> grad = differentiate(layer.activation, alpha, z, y, load_quad(grads + f, count));
        this->store_if_present(layer.output, line, f, count, y);
        this->store_if_present(layer.d_norm_bias, line, f, count, grad);
        this->store_if_present(layer.d_norm_weight, line, f, count, times(grad, normalized));
        // Summed as stored, so that the second pass cancels what it should in half precision too.
        store_quad(grads + f, count, norm.weighted(grad, f, count));
        grad = load_quad(grads + f, count);
        total += sum_of(grad);
        along += sum_of(times(grad, normalized));
      });
      total = warp_sum(total) / features;
      along = warp_sum(along) / features;
      across_warp(features, [&](int f, int count) {
        const Quad<Sum> normalized = norm.normalized(f, count);
        Quad<Sum> grad = load_quad(grads + f, count);
        MARLX_UNROLL
        for (int i = 0; i < kQuad; ++i) {
          grad[i] = math::normalize_backward(grad[i], normalized[i], total, along, norm.scale);
        }
        store_quad(grads + f, count, grad);
      });
    });
  }
};

void launch_chain_backward(const Chain& chain, const Call& call) {
  launch_chain<ChainBackward>(chain, call);
}

}  // namespace marlx::cuda

#include "cuda/chain_block.h"

namespace marlx::cuda {

template <class P>
class ChainForward : public ChainBlock<P, Direction::kForward> {
  using Base = ChainBlock<P, Direction::kForward>;
  using Base::Base, Base::chain_, Base::span, Base::in;
  using T = typename P::Element;
  using Sum = typename P::Sum;

 public:
  static MARLX_DEVICE void run(const Chain& chain) {
    const ChainForward block(chain);
    block.for_each_step([&](Step step) {
      if (step.kind == Step::kProduct) {
        block.product(step.layer);
      } else if (step.kind == Step::kNorm) {
        block.norm(step.layer);
      } else {
        block.gather();
      }
    });
  }

 private:
  MARLX_DEVICE void product(int index) const {
    // It arrives with the product's first stage.
    const auto fetch_bias = [&](int l, const Portion& portion) {
      const ChainLayer& layer = chain_.layers[l];
      const int column = thread_index() * kPerChunk<T>;
      if (column >= layer.tile_columns) return;
      const T* bias = this->parameter(layer.bias);
      const int count = bias ? static_cast<int>(layer.out) - portion.left : 0;
      stage_chunk(this->notes().bias + column, {bias ? bias + portion.left : bias, 0, 1, 1, count},
                  0, column);
    };
    this->multiply(index, fetch_bias, [&](int l, const Portion& portion, auto result) {
      const ChainLayer& layer = chain_.layers[l];
      const Quad<Sum> bias = widen(fetch_quad(this->notes().bias + portion.column, kQuad, true));
      const auto linear = [&](int line) {
        Quad<Sum> z = result(line);
        add_to(z, bias);
        return z;
      };
      if (!layer.keeps_output && layer.kept.data) {
        const QuadColumn<T> kept = this->column_of(layer.kept, portion);
        portion.for_each_line([&](int line) { kept.store(line, linear(line)); });
      }
      if (layer.has_norm) return;

      const QuadColumn<T> output = this->column_of(layer.output, portion);
      const bool is_result = l + 1 == chain_.depth && chain_.result.data;
      const Sum alpha = static_cast<Sum>(layer.alpha);
      if (is_result || !output.is_aligned()) {
        portion.for_each_line([&](int line) {
          const Quad<Sum> y = activate(layer.activation, alpha, linear(line));
          if (output) output.store(line, y);
          if (is_result) this->write_result(line, portion.feature, portion.count, y);
        });
        return;
      }
      // The usual case has a loop without branches for each activation.
      math::Activations::visit(layer.activation, [&](auto kind) {
        portion.for_each_line([&](int line) {
          Quad<Sum> y = linear(line);
          MARLX_UNROLL
          for (int i = 0; i < kQuad; ++i) y[i] = kind.forward(y[i], alpha);
          store_quad(output.at(line), kQuad, true, y);
        });
      });
    });
  }

  MARLX_DEVICE void norm(int l) const {
    const ChainLayer& layer = chain_.layers[l];
    const int features = static_cast<int>(layer.out);
    this->for_each_line([&](int line) {
      const LineNorm<P> norm(layer, span().group, in(layer.kept, line));
      across_warp(features, [&](int f, int count) {
        const Quad<Sum> z = norm.output(norm.normalized(f, count), f, count);
        const Quad<Sum> y = activate(layer.activation, static_cast<Sum>(layer.alpha), z);
        this->store_if_present(layer.output, line, f, count, y);
        if (l + 1 == chain_.depth && chain_.result.data) this->write_result(line, f, count, y);
      });
    });
  }
};

void launch_chain_forward(const Chain& chain, const Call& call) {
  launch_chain<ChainForward>(chain, call);
}

}  // namespace marlx::cuda

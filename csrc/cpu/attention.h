// Attention among the lines of one row, a head at a time.
//
// Scores are held as [keys, queries]. The queries then lie along the lanes, so softmax adds whole
// registers and never the lanes of one.
#pragma once

#include "cpu/elementwise.h"
#include "cpu/matmul.h"
#include "cpu/transpose.h"
#include "math/softmax.h"

namespace marlx::cpu::MARLX_TARGET {

// c = a b. These are so small that `multiply` would spend most of its time on choosing blocks.
template <class T>
[[gnu::noinline]] void multiply_small(Rows<T> c, Strided<T> a, Rows<const T> b, Extent extent) {
  across<T, 1>(extent.columns, [=](auto span) MARLX_INLINE_LAMBDA {
    using V = Vec<T, 1>;
    Index first = 0;
    const auto take_strips = [&]<int kRows>() MARLX_INLINE_LAMBDA {
      for (; first + kRows <= extent.rows; first += kRows) {
        V sums[kRows];
        MARLX_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r] = V(0);
        const T* left = a.from(first, 0).data;
        for (Index k = 0; k < extent.depth; ++k, left += a.column) {
          const V right = span.load(b[k]);
          MARLX_UNROLL
          for (int r = 0; r < kRows; ++r) sums[r] = sums[r] + V(left[r * a.row]) * right;
        }
        MARLX_UNROLL
        for (int r = 0; r < kRows; ++r) span.store(c[first + r], sums[r]);
      }
    };
    take_strips.template operator()<8>();
    take_strips.template operator()<4>();
    take_strips.template operator()<2>();
    take_strips.template operator()<1>();
  });
}

template <class T>
class Attention {
 public:
  // One row's. The mask may be absent, and has a stride of 0 if all queries share its one line.
  struct Operands {
    Rows<const T> query, key, value, mask;
  };

  Attention() = default;
  Attention(const Stage& stage, const Stage& key, Arena& arena)
      : options_(&stage.attention),
        queries_(stage.lines),
        keys_(key.lines),
        key_size_(key.width / stage.attention.heads),
        value_size_(stage.width / stage.attention.heads),
        stride_(round_up(stage.lines, kLanes<T>)) {
    transposed_ = arena.take<T>((key.width + stage.width) * stride_);
    scores_ = arena.take<T>(kScoreMatrices * keys_ * stride_);
  }

  void forward(Rows<T> to, const Operands& in, const math::Dropout& dropout) const {
    prepare(in);
    for (Index head = 0; head < options_->heads; ++head) {
      const Rows<T> weights = weigh(in, head, dropout);
      multiply_small<T>(to.from(0, head * value_size_), transposed(weights),
                        in.value.from(0, head * value_size_), {queries_, value_size_, keys_});
    }
  }

  void backward(Rows<T> d_query, Rows<T> d_key, Rows<T> d_value, Rows<const T> grad,
                const Operands& in, const math::Dropout& dropout) const {
    prepare(in);
    const Rows<T> grad_by_feature = by_feature().from(options_->heads * key_size_);
    transpose(grad_by_feature, grad, queries_, options_->heads * value_size_);
    const Rows<T> d_scores = matrix(kGradient);
    for (Index head = 0; head < options_->heads; ++head) {
      const Index k = head * key_size_, v = head * value_size_;
      multiply_small<T>(d_value.from(0, v), strided(weigh(in, head, dropout)), grad.from(0, v),
                        {keys_, value_size_, queries_});
      multiply_small<T>(d_scores, strided(in.value.from(0, v)), grad_by_feature.from(v),
                        {keys_, queries_, value_size_});
      undo_softmax(in.mask.data && options_->mask_replaces, head, dropout);
      multiply_small<T>(d_key.from(0, k), strided(d_scores), in.query.from(0, k),
                        {keys_, key_size_, queries_});
      multiply_small<T>(d_query.from(0, k), transposed(d_scores), in.key.from(0, k),
                        {queries_, key_size_, keys_});
    }
  }

 private:
  enum { kWeights, kDropped, kMask, kGradient, kScoreMatrices };
  using V = Vec<T, 1>;
  using Span = WholeSpan<T, 1>;

  static Strided<T> strided(Rows<const T> rows) { return {rows.data, rows.stride, 1}; }
  static Strided<T> transposed(Rows<const T> rows) { return strided(rows).transposed(); }
  Rows<T> matrix(int which) const { return {scores_ + which * keys_ * stride_, stride_}; }
  Rows<T> by_feature() const { return {transposed_, stride_}; }

  void prepare(const Operands& in) const {
    transpose(by_feature(), in.query, queries_, options_->heads * key_size_);
    if (in.mask.data) transpose(matrix(kMask), in.mask, queries_, keys_);
  }

  // Fills matrix(kWeights), and returns the same after dropout.
  [[gnu::noinline]] Rows<T> weigh(const Operands& in, Index head,
                                  const math::Dropout& dropout) const {
    const Rows<T> weights = matrix(kWeights), mask = matrix(kMask), dropped = matrix(kDropped);
    multiply_small<T>(weights, strided(in.key.from(0, head * key_size_)),
                      by_feature().from(head * key_size_), {keys_, queries_, key_size_});
    const V scale(options_->scale);
    // Whole registers are stored, so that the next load need not wait for a partial store.
    across<T, 1>(queries_, [&](auto real) MARLX_INLINE_LAMBDA {
      const Span span{real.start};
      for (Index j = 0; j < keys_; ++j) {
        V score = real.load(weights[j]) * scale;
        if (in.mask.data) {
          const V given = real.load(mask[j]);
          score = options_->mask_replaces ? select(is_kept(given), score, given) : score + given;
        }
        span.store(weights[j], score);
      }
      math::softmax<V>(
          keys_, options_->may_see_nothing,
          [=](Index j) MARLX_INLINE_LAMBDA { return span.load(weights[j]); },
          [=](Index j, V value) MARLX_INLINE_LAMBDA { span.store(weights[j], value); });
      for (Index j = 0; options_->dropout > 0 && j < keys_; ++j) {
        span.store(dropped[j], span.load(weights[j]) * factors(dropout, span, head, j));
      }
    });
    return options_->dropout > 0 ? dropped : weights;
  }

  // Turns matrix(kGradient) from the gradient of what `weigh` returned into that of the products.
  [[gnu::noinline]] void undo_softmax(bool replaces, Index head,
                                      const math::Dropout& dropout) const {
    const Rows<T> weights = matrix(kWeights), mask = matrix(kMask), grad = matrix(kGradient);
    const V scale(options_->scale);
    across<T, 1>(queries_, [&](auto real) MARLX_INLINE_LAMBDA {
      const Span span{real.start};
      V expected(0);
      for (Index j = 0; j < keys_; ++j) {
        V value = real.load(grad[j]);
        if (options_->dropout > 0) value = value * factors(dropout, span, head, j);
        expected = expected + value * span.load(weights[j]);
        span.store(grad[j], value);
      }
      for (Index j = 0; j < keys_; ++j) {
        const V value =
            math::softmax_backward(span.load(weights[j]), span.load(grad[j]), expected) * scale;
        span.store(grad[j], replaces ? select(is_kept(real.load(mask[j])), value, V(0)) : value);
      }
    });
  }

  static MARLX_INLINE auto is_kept(V mask) { return magnitude(mask) <= V(0); }

  MARLX_INLINE V factors(const math::Dropout& dropout, Span span, Index head, Index key) const {
    const T kept = static_cast<T>(1 / (1 - options_->dropout));
    return dropout_factors(dropout, kept, span, (head * keys_ + key) * queries_);
  }

  const Stage::Attention* options_;
  Index queries_, keys_, key_size_, value_size_, stride_;
  T *transposed_, *scores_;
};

}  // namespace marlx::cpu::MARLX_TARGET

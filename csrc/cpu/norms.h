// LayerNorm, RMSNorm and BatchNorm, on a tile that is in cache.
#pragma once

#include "cpu/elementwise.h"
#include "math/norm.h"

namespace marlx::cpu::MARLX_TARGET {

// Calls use(r, the sums of term(line, span) over a block's worth of lines from r). Those go side by
// side, and share the last additions. Lines beyond `end` repeat the one before it.
template <class T, class Term, class Use>
MARLX_INLINE void sum_lines(Index first, Index end, Index width, Term term, Use use) {
  constexpr int kSide = simd::kBlockLanes<T>;
  constexpr Index kChain = 16 * kLanes<T>;  // longer ones would lose accuracy
  const Index whole = width / kLanes<T> * kLanes<T>;
  const LastSpan<T> rest{whole, width - whole};
  for (; first < end; first += kSide) {
    simd::Register<T> square[kSide] = {};
    const auto add = [&](simd::Register<T>(&sums)[kSide], auto span) MARLX_INLINE_LAMBDA {
      MARLX_UNROLL
      for (int i = 0; i < kSide; ++i) {
        sums[i] += span.trim(term(smaller(first + i, end - 1), span)).part[0];
      }
    };
    for (Index start = 0; start < whole;) {
      simd::Register<T> chains[kSide] = {};
      for (const Index stop = smaller(start + kChain, whole); start < stop; start += kLanes<T>) {
        add(chains, WholeSpan<T, 1>{start});
      }
      MARLX_UNROLL
      for (int i = 0; i < kSide; ++i) square[i] += chains[i];
    }
    if (rest.count > 0) add(square, rest);
    simd::transpose_blocks<T>(square);
    auto total = square[0] + square[1];
    if constexpr (kSide == 4) total += square[2] + square[3];
    use(first, simd::sum_blocks<T>(total));
  }
}

// A norm over each line's features, for one weight set. Either parameter may be null.
template <class T>
struct LineNorm {
  // Each pass takes this many lines, which hide each other's long chains of dependent instructions.
  static constexpr Index kLinesAtOnce = 16;
  static constexpr int kSide = simd::kBlockLanes<T>;

  Stage::Norm options;
  const T *weight, *bias;
  T *means, *scales;  // of a tile's lines, rounded up to kSide

  // Also fills the means and scales. Without `to`, it does only that.
  [[gnu::noinline]] void forward(Area area, Rows<T> to, Rows<const T> x) const {
    const LineNorm norm = *this;
    for (Index first = 0; first < area.lines; first += kLinesAtOnce) {
      const Index end = smaller(first + kLinesAtOnce, area.lines);
      norm.measure(first, end, area.width, x);
      for (Index r = first; to.data && r < end; ++r) {
        const auto unit = norm.normalized(x, r);
        across<T, 1>(area.width, [=](auto span) MARLX_INLINE_LAMBDA {
          const auto value = norm.weighted(unit(span), span);
          span.store(to[r], norm.bias ? value + span.load(norm.bias) : value);
        });
      }
    }
  }

  // Turns `grad` from the result's gradient into x's.
  [[gnu::noinline]] void backward(Area area, Rows<T> grad, Rows<const T> x) const {
    const LineNorm norm = *this;
    const T width = static_cast<T>(area.width);
    const auto d_unit = [=](Index r, auto span)
                            MARLX_INLINE_LAMBDA { return norm.weighted(span.load(grad[r]), span); };
    for (Index first = 0; first < area.lines; first += kLinesAtOnce) {
      const Index end = smaller(first + kLinesAtOnce, area.lines);
      T offsets[kLinesAtOnce] = {}, slopes[kLinesAtOnce];
      if (options.centers) {
        sum_lines<T>(first, end, area.width, d_unit, [&](Index r, auto sums) MARLX_INLINE_LAMBDA {
          put(offsets + (r - first), sums / width);
        });
      }
      sum_lines<T>(
          first, end, area.width,
          [=](Index r, auto span)
              MARLX_INLINE_LAMBDA { return d_unit(r, span) * norm.normalized(x, r)(span); },
          [&](Index r, auto sums) MARLX_INLINE_LAMBDA { put(slopes + (r - first), sums / width); });
      for (Index r = first; r < end; ++r) {
        const auto unit = norm.normalized(x, r);
        const T offset = offsets[r - first], slope = slopes[r - first], scale = scales[r];
        across<T, 1>(area.width, [=]<class Span>(Span span) MARLX_INLINE_LAMBDA {
          using V = typename Span::V;
          span.store(grad[r], math::normalize_backward(d_unit(r, span), unit(span), V(offset),
                                                       V(slope), V(scale)));
        });
      }
    }
  }

  // Line r, as a function of a span.
  MARLX_INLINE auto normalized(Rows<const T> x, Index r) const {
    return [line = x[r], mean = means[r], scale = scales[r]]<class Span>(Span span)
               MARLX_INLINE_LAMBDA {
                 using V = typename Span::V;
                 return math::normalize(span.load(line), V(mean), V(scale));
               };
  }

 private:
  static MARLX_INLINE void put(T* to, simd::Block<T> values) { memcpy(to, &values, sizeof values); }

  MARLX_INLINE auto weighted(auto value, auto span) const {
    return weight ? value * span.load(weight) : value;
  }

  MARLX_INLINE void measure(Index first, Index end, Index features, Rows<const T> x) const {
    const T width = static_cast<T>(features);
    const T eps = static_cast<T>(options.eps >= 0    ? options.eps
                                 : simd::kIsFloat<T> ? 0x1p-23
                                                     : 0x1p-52);
    if (options.centers) {
      sum_lines<T>(
          first, end, features,
          [=](Index r, auto span) MARLX_INLINE_LAMBDA { return span.load(x[r]); },
          [&](Index r, auto sums) MARLX_INLINE_LAMBDA { put(means + r, sums / width); });
    } else {
      for (Index r = first; r < end; ++r) means[r] = 0;
    }
    sum_lines<T>(
        first, end, features,
        [&]<class Span>(Index r, Span span) MARLX_INLINE_LAMBDA {
          const auto centered = span.load(x[r]) - typename Span::V(means[r]);
          return centered * centered;
        },
        [&](Index r, auto sums) MARLX_INLINE_LAMBDA {
          auto roots = sums / width + eps;
          MARLX_UNROLL
          for (int i = 0; i < kSide; ++i) roots[i] = square_root(roots[i]);
          put(scales + r, 1 / roots);
        });
  }
};

// BatchNorm with known statistics, for one weight set. The weight and the bias may be null.
template <class T>
struct FeatureNorm {
  const T *weight, *bias, *means, *scales;

  [[gnu::noinline]] void forward(Area area, Rows<T> to, Rows<const T> x) const {
    for (Index r = 0; r < area.lines; ++r) {
      across<T, 2>(area.width, [=, *this](auto span) MARLX_INLINE_LAMBDA {
        const auto value = weighted(normalized(x, r)(span), span);
        span.store(to[r], bias ? value + span.load(bias) : value);
      });
    }
  }

  // Turns `grad` from the result's gradient into x's, as if the statistics were constants.
  [[gnu::noinline]] void backward(Area area, Rows<T> grad, Rows<const T>) const {
    for (Index r = 0; r < area.lines; ++r) {
      across<T, 2>(area.width, [=, *this](auto span) MARLX_INLINE_LAMBDA {
        span.store(grad[r], weighted(span.load(grad[r]), span) * span.load(scales));
      });
    }
  }

  // Adds to a row's gradient what passes through the statistics of all `rows` rows.
  MARLX_INLINE void backward_through_statistics(T* dx, const T* x, Index width, const T* d_weight,
                                                const T* d_bias, Index rows) const {
    const T share = 1 / static_cast<T>(rows);
    across<T, 2>(width, [=, *this]<class Span>(Span span) MARLX_INLINE_LAMBDA {
      using V = typename Span::V;
      const V more =
          math::normalize_backward(V(0), normalized({x, 0}, 0)(span), span.load(d_bias),
                                   span.load(d_weight), weighted(span.load(scales), span));
      span.store(dx, span.load(dx) + more * V(share));
    });
  }

  MARLX_INLINE auto normalized(Rows<const T> x, Index r) const {
    return [line = x[r], *this](auto span) MARLX_INLINE_LAMBDA {
      return math::normalize(span.load(line), span.load(means), span.load(scales));
    };
  }

 private:
  MARLX_INLINE auto weighted(auto value, auto span) const {
    return weight ? value * span.load(weight) : value;
  }
};

}  // namespace marlx::cpu::MARLX_TARGET

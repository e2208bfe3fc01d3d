// The stages that take each value of a tile by itself. A result may take its first source's place.
#pragma once

#include "core/network.h"
#include "cpu/any_dtype.h"
#include "math/activations.h"
#include "math/dropout.h"

namespace marlx::cpu::MARLX_TARGET {

// Registers side by side in an activation: as many as fit beside its temporaries.
constexpr int kActivationVectors = 4;

struct Area {
  Index lines, width;
};

// Matrices with no gaps between their lines are one long line, which leaves no lanes empty.
template <class... Matrices>
MARLX_INLINE Area joined(Area area, Matrices... matrices) {
  const bool have_no_gaps = ((!matrices.data || matrices.stride == area.width) && ...);
  return have_no_gaps ? Area{1, area.lines * area.width} : area;
}

// to = function(from...), value by value.
template <int kVectors, class T, class Function, class... Matrices>
MARLX_INLINE void map_values(Area area, Rows<T> to, Function function, Matrices... from) {
  area = joined(area, to, from...);
  for (Index r = 0; r < area.lines; ++r) {
    across<T, kVectors>(area.width, [=](auto span) MARLX_INLINE_LAMBDA {
      span.store(to[r], function(span.load(from[r])...));
    });
  }
}

template <class T>
[[gnu::noinline]] void activate(Stage::Activation activation, Area area, Rows<T> y,
                                Rows<const T> z) {
  const T alpha = static_cast<T>(activation.alpha);
  math::Activations::visit(activation.code, [&]<class Kind>(Kind) {
    map_values<kActivationVectors>(
        area, y,
        [=]<class V>(V value) MARLX_INLINE_LAMBDA { return Kind::forward(value, V(alpha)); }, z);
  });
}

// Turns `grad` from y's gradient into z's. `kept` is y or z, as the activation says. From z it can
// also rebuild y.
template <class T>
[[gnu::noinline]] void activate_backward(Stage::Activation activation, Area area, Rows<T> grad,
                                         Rows<const T> kept, Rows<T> y = {}) {
  area = joined(area, grad, kept, y);
  const T alpha = static_cast<T>(activation.alpha);
  math::Activations::visit(activation.code, [&]<class Kind>(Kind) {
    for (Index r = 0; r < area.lines; ++r) {
      across<T, kActivationVectors / 2>(area.width, [=](auto span) MARLX_INLINE_LAMBDA {
        using V = typename decltype(span)::V;
        const V value = span.load(kept[r]);
        span.store(grad[r], Kind::backward(value, span.load(grad[r]), V(alpha)));
        if (!Kind::kKeepsOutput && y.data) span.store(y[r], Kind::forward(value, V(alpha)));
      });
    }
  });
}

template <class T>
[[gnu::noinline]] void copy_values(Area area, Rows<T> to, Rows<const T> from) {
  for (Index r = 0; r < area.lines; ++r) copy_row(to[r], from[r], area.width);
}

template <class T>
[[gnu::noinline]] void clear_values(Area area, Rows<T> to) {
  area = joined(area, to);
  for (Index r = 0; r < area.lines; ++r) zero_row(to[r], area.width);
}

template <class T>
[[gnu::noinline]] void add_values(Area area, Rows<T> to, Rows<const T> a, Rows<const T> b) {
  map_values<2>(area, to, [](auto x, auto y) MARLX_INLINE_LAMBDA { return x + y; }, a, b);
}

// b is as wide as a, or has one value for each line.
template <class T>
[[gnu::noinline]] void multiply_values(Area area, Rows<T> to, Rows<const T> a, Rows<const T> b,
                                       Index b_width) {
  if (b_width == area.width) {
    return map_values<2>(area, to, [](auto x, auto y) MARLX_INLINE_LAMBDA { return x * y; }, a, b);
  }
  for (Index r = 0; r < area.lines; ++r) scale_row(to[r], a[r], *b[r], area.width);
}

// What dropout multiplies a span's values by, which are at the places from `first` + span.start.
template <class T, class Span>
MARLX_INLINE auto dropout_factors(const math::Dropout& dropout, T kept, Span span, Index first) {
  using Words = typename simd::VectorOf<std::uint32_t, 4 * kLanes<T>>::Type;
  using Draws = simd::Register<std::conditional_t<simd::kIsFloat<T>, std::int32_t, std::int64_t>>;
  Words lanes;
  MARLX_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) lanes[i] = i;
  return Span::V::build([&](int i) MARLX_INLINE_LAMBDA {
    const auto place = static_cast<std::uint32_t>(first + span.start + i * kLanes<T>);
    const auto draws = __builtin_convertvector(dropout.draw(lanes + place), Draws);
    return draws < dropout.threshold ? simd::Register<T>{} : simd::broadcast(kept);
  });
}

// One row's lines. Backward is the same.
template <class T>
[[gnu::noinline]] void drop(const math::Dropout dropout, double probability, Area area, Rows<T> to,
                            Rows<const T> from) {
  const T kept = static_cast<T>(1 / (1 - probability));
  for (Index r = 0; r < area.lines; ++r) {
    across<T, 4>(area.width, [=](auto span) MARLX_INLINE_LAMBDA {
      span.store(to[r], span.load(from[r]) * dropout_factors(dropout, kept, span, r * area.width));
    });
  }
}

}  // namespace marlx::cpu::MARLX_TARGET

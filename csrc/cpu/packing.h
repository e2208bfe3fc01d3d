// Copies a product's operands into the layouts that the register tiles read fastest.
#pragma once

#include "cpu/matmul.h"

namespace marlx::cpu::MARLX_TARGET {

// The elements E of a packed operand are T, or Pair: two steps of the depth in one.
template <class E>
constexpr Index kDepthOf = std::is_same_v<E, Pair> ? 2 : 1;

// The right operand cut into panels of kPanelWidth columns: element (k, n) is at
// data[n / kPanelWidth * panel + k * row + n % kPanelWidth]. Whole registers are readable.
template <class E>
struct Panels {
  const E* data;
  Index row, panel;

  static MARLX_INLINE Panels packed(const void* data, Index depth) {
    return {static_cast<const E*>(data), kPanelWidth<E>,
            ceil_div(depth, kDepthOf<E>) * kPanelWidth<E>};
  }
  MARLX_INLINE Panels from(Index k, Index n) const {
    return {data + n / kPanelWidth<E> * panel + k / kDepthOf<E> * row, row, panel};
  }
};

// One register's worth of columns, of which the first `count` are real.
template <class E, class S>
MARLX_INLINE void pack_transposing(E* to, Strided<S> b, Index depth, Index count) {
  constexpr int kSide = simd::kBlockLanes<E>;
  const auto pack_squares = [&](auto load) MARLX_INLINE_LAMBDA {
    // A last square that overlaps the one before it covers a ragged depth.
    for (Index start = 0; start < depth; start += kSide) {
      const Index k = smaller(start, depth - kSide);
      simd::Register<E> square[kSide];
      MARLX_UNROLL
      for (int i = 0; i < kSide; ++i) square[i] = load(i, k);
      simd::transpose_blocks<E>(square);
      MARLX_UNROLL
      for (int i = 0; i < kSide; ++i) simd::store(to + (k + i) * kPanelWidth<E>, square[i]);
    }
  };
  if (count == kLanes<E>) {
    return pack_squares([&](int i, Index k) MARLX_INLINE_LAMBDA {
      return simd::load_blocks(b.data + k, [&](int j) { return (i + j * kSide) * b.column; });
    });
  }
  pack_squares([&](int i, Index k) MARLX_INLINE_LAMBDA {
    return simd::load_blocks(b.data + k,
                             [&](int j) { return smaller(i + j * kSide, count - 1) * b.column; });
  });
}

template <class E, class S>
void pack_panel(E* to, Strided<S> b, Index depth, Index width) {
  constexpr Index kL = kLanes<E>, kWidth = kPanelWidth<E>;
  if (b.column == 1 && width == kWidth) {
    for (Index k = 0; k < depth; ++k) {
      MARLX_UNROLL
      for (Index n = 0; n < kWidth; n += kL) {
        simd::store(to + k * kWidth + n, simd::load(b.data + k * b.row + n));
      }
    }
    return;
  }
  for (Index n = 0; n < width; n += kL) {
    const Index count = smaller(kL, width - n);
    if (b.row == 1 && depth >= simd::kBlockLanes<E>) {
      pack_transposing(to + n, b.from(0, n), depth, count);
      continue;
    }
    for (Index k = 0; k < depth; ++k) {
      const S* from = b.from(k, n).data;
      simd::store(to + k * kWidth + n, b.column == 1 ? simd::load_first(from, count)
                                                     : simd::load_strided(from, b.column, count));
    }
  }
}

// Joins rows 2k and 2k + 1 into row k, and an odd last row with zeros. Writes whole registers.
template <class S>
void pair_rows(Rows<Pair> to, Rows<const S> from, Index depth, Index width) {
  for (Index k = 0; k < depth; k += 2) {
    across<float, 1>(width, [&](auto span) MARLX_INLINE_LAMBDA {
      const simd::Floats second = k + 1 < depth ? span.load(from[k + 1]).part[0] : simd::Floats{};
      simd::store(to[k / 2] + span.start, simd::pair_up<S>(span.load(from[k]).part[0], second));
    });
  }
}

// Joins the neighbours in each of the contiguous rows, and an odd last element with a zero.
template <class S>
Strided<Pair> pair_columns(Pair* to, Rows<const S> from, Index rows, Index depth) {
  const Index pairs = ceil_div(depth, 2);
  for (Index r = 0; r < rows; ++r) {
    to[(r + 1) * pairs - 1] = 0;
    if (Half<S> && depth >= kLanes<Bfloat16>) {
      copy_row(reinterpret_cast<std::uint16_t*>(to + r * pairs),
               reinterpret_cast<const std::uint16_t*>(from[r]), depth);
    } else {
      copy_row(reinterpret_cast<PairHalf*>(to + r * pairs), from[r], depth);
    }
  }
  return {to, pairs, 1};
}

// The left operand, one of whose strides is 1. `to` has room for its rows in whole registers.
template <class S>
MARLX_INLINE Strided<Pair> left_in_pairs(Pair* to, Strided<S> a, Index rows, Index depth) {
  if (a.column == 1) return pair_columns<S>(to, {a.data, a.row}, rows, depth);
  const Index stride = round_up(rows, kLanes<Pair>);
  pair_rows<S>({to, stride}, {a.data, a.column}, depth, rows);
  return {to, 1, stride};
}

template <class S>
void pack_panel_in_pairs(Pair* to, Strided<S> b, Index depth, Index width) {
  constexpr Index kWidth = kPanelWidth<Pair>;
  if (b.column == 1) return pair_rows<S>({to, kWidth}, {b.data, b.row}, depth, width);
  const bool is_aligned = reinterpret_cast<std::uintptr_t>(b.data) % sizeof(Pair) == 0;
  if (Half<S> && b.row == 1 && b.column % 2 == 0 && depth % 2 == 0 && is_aligned) {
    // Such weights are pairs as they lie.
    const Strided<Pair> pairs{reinterpret_cast<const Pair*>(b.data), 1, b.column / 2};
    return pack_panel(to, pairs, depth / 2, width);
  }
  if (b.row == 1) {
    constexpr Index kPiece = 64;
    for (Index k = 0; k < depth; k += kPiece) {
      const Index piece = smaller(kPiece, depth - k);
      alignas(kCacheLineBytes) Pair joined[kPiece / 2 * kWidth];
      const Strided<Pair> pairs = pair_columns<S>(joined, {b.data + k, b.column}, width, piece);
      pack_panel(to + k / 2 * kWidth, pairs.transposed(), ceil_div(piece, 2), width);
    }
    return;
  }
  constexpr Index kPiece = 32;
  for (Index k = 0; k < depth; k += kPiece) {
    const Index piece = smaller(kPiece, depth - k);
    float widened[kPiece * kWidth];
    pack_panel(widened, b.from(k, 0), piece, width);
    pair_rows<float>({to + k / 2 * kWidth, kWidth}, {widened, kWidth}, piece, width);
  }
}

template <class E, class S>
MARLX_INLINE Panels<E> pack_panels(E* to, Strided<S> b, Index depth, Index columns) {
  const auto panels = Panels<E>::packed(to, depth);
  for (Index n = 0; n < columns; n += kPanelWidth<E>, to += panels.panel) {
    const Index width = smaller(kPanelWidth<E>, columns - n);
    if constexpr (kDepthOf<E> == 2) {
      pack_panel_in_pairs(to, b.from(0, n), depth, width);
    } else {
      pack_panel(to, b.from(0, n), depth, width);
    }
  }
  return panels;
}

}  // namespace marlx::cpu::MARLX_TARGET

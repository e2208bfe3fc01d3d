// The register tiles behind every matrix product.
#pragma once

#include "cpu/lookahead.h"
#include "cpu/packing.h"

namespace marlx::cpu::MARLX_TARGET {

// Moves along kRows rows of a left operand, a column at a time.
template <class Left, int kRows>
struct LeftColumn;

template <class E, int kRows>
struct LeftColumn<Strided<E>, kRows> {
  Strided<E> a;

  MARLX_INLINE explicit LeftColumn(Strided<E> a) : a(a) {}
  MARLX_INLINE E operator[](int r) const { return a.data[r * a.row]; }
  MARLX_INLINE void advance() {
    a.data += a.column;
#ifdef __clang__
    // Hides how it moves. Clang would otherwise reach each row from the one before, in a chain of
    // additions that takes as long as the FMAs.
    asm("" : "+r"(a.data));
#endif
  }
};

template <class E, int kRows>
struct LeftColumn<Gathered<E>, kRows> {
  const E* rows[kRows];
  const Index* column;

  MARLX_INLINE explicit LeftColumn(Gathered<E> a) : column(a.columns) {
    MARLX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      rows[r] = a.data + a.rows[r];
      asm("" : "+r"(rows[r]));  // or the compiler adds the two offsets anew for every element
    }
  }
  MARLX_INLINE E operator[](int r) const { return rows[r][*column]; }
  MARLX_INLINE void advance() { ++column; }
};

// Broadcasts elements of a against registers of b. Only the last register may be partly used.
template <class T, int kRows, int kVectors, class Left, class E>
MARLX_INLINE void outer_tile(Output<T> c, Left a, Panels<E> b, Index columns, Index depth,
                             Lookahead& ahead) {
  constexpr int kL = kLanes<T>;
  simd::Register<T> sums[kRows][kVectors] = {};
  const Index turn = ahead.is_done() ? depth : Lookahead::kTurnDepth;
  // Where b is cold, so is c.
  if (turn < depth) {
    MARLX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      prefetch_row(reinterpret_cast<const char*>(c.rows[r]), kVectors * kVectorBytes);
    }
  }
  LeftColumn<Left, kRows> left(a);
  const E* right = b.data;
  for (Index remaining = depth; remaining > 0; remaining -= turn) {
    ahead.take_turns(ceil_div(kVectors, kPanelVectors));
#pragma GCC unroll 2
    for (Index k = smaller(remaining, turn); k > 0; --k) {
      simd::Register<E> loaded[kVectors];
      MARLX_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        loaded[v] = simd::load(right + v / kPanelVectors * b.panel + v % kPanelVectors * kL);
      }
      MARLX_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const auto factor = simd::broadcast(left[r]);
        MARLX_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = simd::multiply_add(sums[r][v], factor, loaded[v]);
        }
      }
      left.advance(), right += b.row;
    }
  }

  const Index last = columns - (kVectors - 1) * kL;
  if (c.addend.data) {
    MARLX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      MARLX_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const T* from = c.addend[r] + v * kL;
        sums[r][v] +=
            v + 1 < kVectors || last == kL ? simd::load(from) : simd::load_first(from, last);
      }
    }
  }
  MARLX_UNROLL
  for (int r = 0; r < kRows; ++r) {
    MARLX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (v + 1 < kVectors) {
        simd::store(c.rows[r] + v * kL, sums[r][v]);
      } else {
        simd::store_first(c.rows[r] + v * kL, sums[r][v], last);
      }
    }
  }
}

template <class T, int kRows, int kVectors, class Left, class E>
MARLX_INLINE void narrow_tile(Output<T> c, Left a, Panels<E> b, Index columns, Index depth,
                              Lookahead& ahead) {
  if constexpr (kVectors > 1) {
    if (columns <= (kVectors - 1) * kLanes<T>) {
      return narrow_tile<T, kRows, kVectors - 1>(c, a, b, columns, depth, ahead);
    }
  }
  outer_tile<T, kRows, kVectors>(c, a, b, columns, depth, ahead);
}

// A product one register wide has room for taller tiles, and needs them to fill the FMA pipes.
constexpr int kNarrowTileRows = 2 * kTileRows;

// Strips of kRows rows, each across all of b's panels.
template <class T, int kRows, class E>
__attribute__((noinline)) void outer_strips(Output<T> c, Strided<E> a, const Panels<E>& b,
                                            const Extent& extent, Lookahead& ahead) {
  // Two FMA pipes of latency 4 need 8 independent sums, so few rows take several panels at once.
  constexpr int kVectors = round_up(ceil_div(8, kRows), kPanelVectors);
  constexpr Index kWidth = kVectors * kLanes<T>;
  const auto [rows, columns, depth] = extent;
  for (Index r = 0; r < rows; r += kRows) {
    if constexpr (kRows > kTileRows) {
      outer_tile<T, kRows, 1>(c.from(r, 0), a.from(r, 0), b, columns, depth, ahead);
    } else {
      Index n = 0;
      for (; n + kWidth <= columns; n += kWidth) {
        outer_tile<T, kRows, kVectors>(c.from(r, n), a.from(r, 0), b.from(0, n), kWidth, depth,
                                       ahead);
      }
      for (; n < columns; n += kPanelWidth<T>) {
        const Index width = smaller(kPanelWidth<T>, columns - n);
        narrow_tile<T, kRows, kPanelVectors>(c.from(r, n), a.from(r, 0), b.from(0, n), width, depth,
                                             ahead);
      }
    }
  }
}

// Each row takes a general register. In a function of its own, the tile has enough of them.
template <class T, int kRows, int kVectors>
[[gnu::noinline]] void gathered_tile(const Output<T>& c, Gathered<T> a, Rows<const T> b,
                                     Index columns, Index depth) {
  Lookahead none;
  narrow_tile<T, kRows, kVectors>(c, a, Panels<T>{b.data, b.stride, 0}, columns, depth, none);
}

constexpr int kDotColumns = 4;
constexpr int kDotRows = kRegisters == 32 ? 6 : 3;
template <class T>
constexpr Index kDotTurnDepth = Lookahead::kTurnDepth * kLanes<T> / 2;

// Dot products along k, for operands that are both contiguous in k. Needs no packing and wastes
// no lanes on a narrow output, but pays for a horizontal sum per element.
template <class T, int kRows, class S>
__attribute__((noinline)) void dot_strip(const Output<T>& c, const Strided<T>& a,
                                         const Strided<S>& b, Index columns, Index depth,
                                         Lookahead& ahead) {
  constexpr int kL = kLanes<T>, kSide = simd::kBlockLanes<T>;
  for (Index n = 0; n < columns; n += kDotColumns) {
    const S* right[kDotColumns];
    MARLX_UNROLL
    for (int j = 0; j < kDotColumns; ++j)
      right[j] = b.data + smaller(n + j, columns - 1) * b.column;

    simd::Register<T> sums[kRows][kDotColumns] = {};
    const auto accumulate = [&](Index k, auto load) MARLX_INLINE_LAMBDA {
      simd::Register<T> left[kRows];
      MARLX_UNROLL
      for (int r = 0; r < kRows; ++r) left[r] = load(a.data + r * a.row + k);
      MARLX_UNROLL
      for (int j = 0; j < kDotColumns; ++j) {
        const auto loaded = load(right[j] + k);
        MARLX_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r][j] += left[r] * loaded;
      }
    };
    Index k = 0;
    for (Index end = 0; end < depth;) {
      ahead.take_turns(1);
      for (end = smaller(end + kDotTurnDepth<T>, depth); k + kL <= end; k += kL) {
        accumulate(k, [](const auto* from) MARLX_INLINE_LAMBDA { return simd::load(from); });
      }
    }
    if (k < depth) {
      accumulate(k, [&](const auto* from)
                        MARLX_INLINE_LAMBDA { return simd::load_first(from, depth - k); });
    }

    MARLX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      MARLX_UNROLL
      for (int j = 0; j < kDotColumns; j += kSide) {
        simd::Register<T>* square = sums[r] + j;
        simd::transpose_blocks<T>(square);
        auto total = square[0] + square[1];
        if constexpr (kSide == 4) total += square[2] + square[3];
        simd::Block<T> dots = simd::sum_blocks<T>(total);
        if (n + j + kSide <= columns) {
          simd::Block<T> addend{};
          if (c.addend.data) memcpy(&addend, c.addend[r] + n + j, sizeof addend);
          dots += addend;
          memcpy(c.rows[r] + n + j, &dots, sizeof dots);
          continue;
        }
        MARLX_UNROLL
        for (int i = 0; i < kSide - 1; ++i) {
          const Index column = n + j + i;
          if (column < columns)
            c.rows[r][column] = dots[i] + (c.addend.data ? c.addend[r][column] : 0);
        }
      }
    }
  }
}

// Cuts `rows` into `strips` of about equal height, because a last strip of one or two rows would
// run far below the peak. Calls body(height, first row, end row), with height a compile-time
// constant, for the taller ones and for the shorter ones.
template <int kMostRows, class Body>
MARLX_INLINE void for_each_height(Index rows, Index strips, Body body) {
  const Index shorter = rows / strips, taller_rows = rows % strips * (shorter + 1);
  for (Index first = 0, end; first < rows; first = end) {
    const Index height = shorter + (first < taller_rows);
    end = first < taller_rows ? taller_rows : rows;
    [&]<int... kLess>(std::integer_sequence<int, kLess...>) MARLX_INLINE_LAMBDA {
      ((height == kLess + 1 ? body(std::integral_constant<int, kLess + 1>(), first, end) : void()),
       ...);
    }(std::make_integer_sequence<int, kMostRows>());
  }
}

}  // namespace marlx::cpu::MARLX_TARGET

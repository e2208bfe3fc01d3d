// Cuts a product into blocks that fit the caches, and chooses the register tile for them.
#include "cpu/matmul.h"

#include "cpu/parallel.h"
#include "cpu/tiles.h"

namespace marlx::cpu::MARLX_TARGET {
namespace {

// A block of b stays in a 32 KiB L1 cache while the rows of a stream past it. AVX-512's panels
// are so wide that half of that would leave too short a loop over k.
constexpr Index kBlockBytes = kVectorBytes == 64 ? 32768 : 16384;
// Those rows stay in a 512 KiB L2 cache for all blocks of the same depth. Pairs are on the stack.
constexpr Index kLeftBytes = 192 * 1024, kLeftPairBytes = 48 * 1024;

// Up to this many rows, packing b costs more than it saves. b is then read in shallow blocks,
// which follow its rows through memory.
constexpr Index kInPlaceRows = 2 * kTileRows, kInPlaceBytes = 32768, kLeastInPlaceDepth = 32;
// Rounding to pairs repays from this many rows and this depth.
constexpr Index kLeastForPairs = 8;

// The size of as few, about equal, parts of at most `most` as cover `size`.
MARLX_INLINE Index equal_parts(Index size, Index most, Index multiple = 1) {
  return size <= most ? size : round_up(ceil_div(size, ceil_div(size, most)), multiple);
}

template <class T, class E>
void multiply_panels(const Output<T>& c, Strided<E> a, const Panels<E>& b, Extent extent,
                     Lookahead& ahead) {
  const Index depth = ceil_div(extent.depth, kDepthOf<E>);
  const bool is_narrow = extent.columns <= kLanes<T>;
  const Index strips = ceil_div(extent.rows, is_narrow ? kNarrowTileRows : kTileRows);
  ahead.spread_over(strips * ceil_div(extent.columns, kPanelWidth<T>) *
                    ceil_div(depth, Lookahead::kTurnDepth));
  for_each_height<kNarrowTileRows>(
      extent.rows, strips, [&](auto rows, Index first, Index end) MARLX_INLINE_LAMBDA {
        outer_strips<T, rows>(c.from(first, 0), a.from(first, 0), b,
                              {end - first, extent.columns, depth}, ahead);
      });
}

// What follows a matrix in memory is the next weight set's, whose turn will come.
template <class S>
MARLX_INLINE Lookahead past_the_end(Strided<S> b, Extent extent) {
  const Index size = extent.columns * extent.depth * sizeof(S);
  return {reinterpret_cast<std::uintptr_t>(b.data) + size, 1, 0, smaller(size, kBlockBytes)};
}

// One product of elements E, block by block.
template <class T, class E, class S>
class Blocks {
 public:
  Blocks(Strided<S> b, const void* packed, Extent extent, bool is_cold)
      : b_(b), packed_(packed), extent_(extent), is_cold_(is_cold) {
    const auto [rows, columns, depth] = extent;
    const bool follows_rows = !packed && b.column == 1, compact = depth * b.row <= kBlockSize;
    const bool in_place = std::is_same_v<S, E> && follows_rows && (compact || rows <= kInPlaceRows);
    // Reading in place stops at the last whole register.
    if (in_place) readable_ = columns % kLanes<T> == 0 ? columns : columns / kWidth * kWidth;

    Index most_depth = kBlockSize / kWidth;
    if (follows_rows && !compact && rows <= kInPlaceRows) {
      const Index fitting = kInPlaceBytes / sizeof(S) / b.row;
      most_depth = smaller(most_depth, larger(fitting, kLeastInPlaceDepth));
    }
    block_.depth = equal_parts(depth, most_depth * kDepthOf<E>, kDepthOf<E>);
    const Index elements = ceil_div(block_.depth, kDepthOf<E>);
    const bool used_once = rows <= kTileRows && (packed || in_place);
    block_.columns = used_once ? columns : kBlockSize / elements / kWidth * kWidth;
    const Index left_size = (kInPairs ? kLeftPairBytes : kLeftBytes) / sizeof(E);
    block_.rows = equal_parts(rows, left_size / elements / kLanes<E> * kLanes<E>);
  }

  void multiply(const Output<T>& c, Strided<T> a) const {
    alignas(kCacheLineBytes) E left[kInPairs ? kLeftPairBytes / sizeof(E) : 1];
    for (Index r = 0; r < extent_.rows; r += block_.rows) {
      const Index rows = smaller(block_.rows, extent_.rows - r);
      Output<T> to = c.from(r, 0);
      for (Index k = 0; k < extent_.depth; k += block_.depth, to.addend = to.rows) {
        if constexpr (kInPairs) {
          multiply_across(to, left_in_pairs(left, a.from(r, k), rows, depth_at(k)), rows, k);
        } else {
          multiply_across(to, a.from(r, k), rows, k);
        }
      }
    }
  }

 private:
  static constexpr bool kInPairs = kDepthOf<E> == 2;
  static constexpr Index kWidth = kPanelWidth<E>, kBlockSize = kBlockBytes / sizeof(E);

  Index depth_at(Index k) const { return smaller(block_.depth, extent_.depth - k); }
  Index width_at(Index n) const {
    return smaller(block_.columns, (n < readable_ ? readable_ : extent_.columns) - n);
  }

  void multiply_across(const Output<T>& c, Strided<E> a, Index rows, Index k) const {
    alignas(kCacheLineBytes) E buffer[kBlockSize];
    const Index depth = depth_at(k);
    for (Index n = 0, width; n < extent_.columns; n += width) {
      width = width_at(n);
      Panels<E> panels;
      if (packed_) {
        panels = Panels<E>::packed(packed_, extent_.depth).from(k, n);
      } else if (n < readable_) {
        panels = {reinterpret_cast<const E*>(b_.from(k, n).data), b_.row, kWidth};
      } else {
        panels = pack_panels(buffer, b_.from(k, n), depth, width);
      }
      Lookahead ahead = is_cold_ ? after(k, n, width) : Lookahead();
      multiply_panels(c.from(0, n), a, panels, {rows, width, depth}, ahead);
    }
  }

  Lookahead after(Index k, Index n, Index width) const {
    if (!packed_ && extent_.rows <= kInPlaceRows && b_.column == 1) {
      // Shallow blocks lie one after another, so each piece of one fetches its share of the next.
      const Index depth = depth_at(k), start = (k + depth) * b_.row + n * depth;
      if (b_.row != extent_.columns) return {};
      return {reinterpret_cast<std::uintptr_t>(b_.data) + start * sizeof(S), 1, 0,
              width * depth * Index{sizeof(S)}};
    }
    n += width;
    if (n == extent_.columns) k += block_.depth, n = 0;
    if (k >= extent_.depth) return packed_ ? Lookahead() : past_the_end(b_, extent_);
    if (!packed_) return Lookahead::over(b_.from(k, n), depth_at(k), width_at(n));
    // Panels that are used once are streams, which the hardware follows by itself.
    if (extent_.rows <= kTileRows) return {};
    const Panels<E> next = Panels<E>::packed(packed_, extent_.depth).from(k, n);
    return Lookahead::over(Strided<E>{next.data, next.panel, 1}, ceil_div(width_at(n), kWidth),
                           ceil_div(depth_at(k), kDepthOf<E>) * kWidth);
  }

  const Strided<S> b_;
  const void* const packed_;
  const Extent extent_;
  const bool is_cold_;
  Extent block_;
  Index readable_ = 0;  // columns that are read in place
};

template <class T, class S>
void multiply_dots(const Output<T>& c, Strided<T> a, Strided<S> b, Extent extent, bool is_cold) {
  const auto [rows, columns, depth] = extent;
  const Index block_width = larger(kBlockBytes / sizeof(T) / depth / kDotColumns, 1) * kDotColumns;
  const Index strips = ceil_div(rows, kDotRows), turns = strips * ceil_div(depth, kDotTurnDepth<T>);
  for (Index n = 0; n < columns; n += block_width) {
    const Index width = smaller(block_width, columns - n);
    Lookahead ahead;
    if (is_cold && b.column == depth) {
      const auto next = reinterpret_cast<std::uintptr_t>(b.from(0, n).data);
      const Index column_bytes = depth * sizeof(S);
      ahead = {next + smaller(block_width, columns) * column_bytes, 1, 0, width * column_bytes};
      ahead.spread_over(turns * ceil_div(width, kDotColumns));
    }
    for_each_height<kDotRows>(
        rows, strips, [&](auto count, Index first, Index end) MARLX_INLINE_LAMBDA {
          for (Index row = first; row < end; row += count) {
            dot_strip<T, count>(c.from(row, n), a.from(row, 0), b.from(0, n), width, depth, ahead);
          }
        });
  }
}

// Compares the two forms' costs, in FMA instructions. The weights were measured on Zen 3.
template <class T>
bool prefers_dots(Extent extent, bool in_pairs) {
  constexpr Index kL = kLanes<T>, kHorizontalSum = 4, kTransposeRegister = 5;
  const auto [rows, columns, depth] = extent;
  // Dot products load more for each FMA, which costs them an eighth.
  const Index per_dot = ceil_div(depth, kL) * 9 / 8 + kHorizontalSum;
  const Index dots = rows * round_up(columns, kDotColumns) * per_dot;
  const Index steps = in_pairs ? ceil_div(depth, 2) : depth;
  return dots < ceil_div(columns, kL) * steps * (larger(rows, 4) + kTransposeRegister);
}

// Whether a product of T and S can be one of pairs on this target.
template <class T, class S>
constexpr bool kHasPairs = kHasBfloat16Dots && simd::kIsFloat<T> && !std::is_same_v<S, Float16>;

template <class T, class S>
void multiply_serially(const Output<T>& c, Strided<T> a, Strided<S> b, const void* packed,
                       Extent extent, const Method& method) {
  const bool in_pairs = kHasPairs<T, S> && method.dtype == Dtype::kBfloat16 &&
                        (packed || smaller(extent.rows, extent.depth) >= kLeastForPairs);
  if (!packed && a.column == 1 && b.row == 1 && prefers_dots<T>(extent, in_pairs)) {
    return multiply_dots(c, a, b, extent, method.is_cold);
  }
  if constexpr (kHasPairs<T, S>) {
    if (in_pairs) return Blocks<T, Pair, S>(b, packed, extent, method.is_cold).multiply(c, a);
  }
  Blocks<T, T, S>(b, packed, extent, method.is_cold).multiply(c, a);
}

template <class T>
bool packs_in_pairs(Dtype dtype) {
  return kHasPairs<T, Bfloat16> && dtype == Dtype::kBfloat16;
}

}  // namespace

template <class T>
void pack(T* to, const StoredMatrix& b, Index depth, Index columns) {
  b.visit<T>([&]<class S>(Strided<S> matrix) {
    if constexpr (kHasPairs<T, S> && Half<S>) {
      pack_panels(reinterpret_cast<Pair*>(to), matrix, depth, columns);
    } else {
      pack_panels(to, matrix, depth, columns);
    }
  });
}

template <class T>
void multiply(const Output<T>& c, Strided<T> a, const Right<T>& b, Extent extent,
              const Method& method) {
  const auto multiply_part = [&](Index r, Index n, Index rows, Index columns) {
    const Index depth = extent.depth;
    const Index elements = packs_in_pairs<T>(b.matrix.dtype) ? ceil_div(depth, 2) : depth;
    b.matrix.template visit<T>([&](auto matrix) {
      multiply_serially(c.from(r, n), a.from(r, 0), matrix.from(0, n),
                        b.packed ? b.packed + n * elements : nullptr, {rows, columns, depth},
                        method);
    });
  };
  if (method.threads == 1) return multiply_part(0, 0, extent.rows, extent.columns);
  // Parts of a weight gradient's rows, or of a tile's panels, have their cache lines to themselves.
  const bool by_rows = a.column != 1;
  const Index size = by_rows ? extent.rows : extent.columns;
  const Index unit = by_rows ? kCacheLineBytes / sizeof(T) : kPanelWidth<T>;
  const Index units = ceil_div(size, unit);
  const int parts =
      worthwhile_parts(smaller(method.threads, units), 1, by_rows ? extent.depth : extent.rows,
                       extent.columns * (by_rows ? extent.rows : extent.depth));
  in_parallel(parts, method.threads, [&](int part) {
    const Index first = units * part / parts * unit;
    const Index count = smaller(units * (part + 1) / parts * unit, size) - first;
    by_rows ? multiply_part(first, 0, count, extent.columns)
            : multiply_part(0, first, extent.rows, count);
  });
}

template void pack(float*, const StoredMatrix&, Index, Index);
template void pack(double*, const StoredMatrix&, Index, Index);
template void multiply(const Output<float>&, Strided<float>, const Right<float>&, Extent,
                       const Method&);
template void multiply(const Output<double>&, Strided<double>, const Right<double>&, Extent,
                       const Method&);

}  // namespace marlx::cpu::MARLX_TARGET

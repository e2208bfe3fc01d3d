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
// A c that is too large for that cache is quicker to update in longer pieces of its rows. The roles
// then change: a wide block of b stays in L2, and each strip of a crosses it from L1.
constexpr Index kWideRowBytes = 512, kWideBlockRows = 96 * kTileRows;

// Up to this many rows, packing b costs more than it saves. b is then read in shallow blocks,
// which follow its rows through memory.
constexpr Index kInPlaceRows = 2 * kTileRows, kInPlaceBytes = 32768, kLeastInPlaceDepth = 32;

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

// One product of elements E, block by block.
template <class T, class E, class S>
class Blocks {
 public:
  Blocks(const StoredMatrix& a, Strided<S> b, const void* packed, Extent extent,
         const Method& method)
      : a_(a), b_(b), packed_(packed), extent_(extent), method_(method) {
    const auto [rows, columns, depth] = extent;
    const bool follows_rows = !packed && b.column == 1, compact = depth * b.row <= kBlockSize;
    const bool in_place = std::is_same_v<S, E> && follows_rows && (compact || rows <= kInPlaceRows);
    // Reading in place stops at the last whole register.
    if (in_place) readable_ = columns % kLanes<T> == 0 ? columns : columns / kWidth * kWidth;

    Index most_depth = kBlockSize / kWidth;
    is_shallow_ = follows_rows && !compact && rows <= kInPlaceRows;
    if (is_shallow_) {
      const Index fitting = kInPlaceBytes / sizeof(S) / b.row;
      most_depth = smaller(most_depth, larger(fitting, kLeastInPlaceDepth));
    }
    block_.depth = equal_parts(depth, most_depth * kDepthOf<E>, kDepthOf<E>);
    const Index elements = ceil_div(block_.depth, kDepthOf<E>);
    const bool used_once = rows <= kTileRows && (packed || in_place);
    const Index fitting_rows = (kInPairs ? kLeftPairBytes : kLeftBytes) / sizeof(E) / elements;
    block_.columns = used_once ? columns : kBlockSize / elements / kWidth * kWidth;
    block_.rows = equal_parts(rows, fitting_rows / kLanes<E> * kLanes<E>);
    const Index c_bytes = rows * columns * sizeof(T);
    if (method.wide_blocks && method.is_cold && (a.column != 1 || c_bytes > kCachedBytes)) {
      const Index wide = smaller(kWideRowBytes / sizeof(T), kWideBlockSize / elements);
      block_.columns = larger(block_.columns, wide / kWidth * kWidth);
      wide_block_ = reinterpret_cast<E*>(method.wide_blocks);
      if (!kInPairs) block_.rows = equal_parts(rows, kWideBlockRows, kTileRows);
    }
    // Where b lies along its depth, as many blocks of a as fit are used together, to follow it.
    const bool follows_depth = !kInPairs && !follows_rows && !method.left_is_cold;
    slab_depth_ = block_.depth * (follows_depth ? larger(fitting_rows / block_.rows, 1) : 1);
  }

  // Inlined, its buffers would stay on the stack while the caller runs another type's product.
  __attribute__((noinline)) void multiply(const Output<T>& c) const {
    alignas(kCacheLineBytes) E left[kInPairs ? kLeftPairBytes / sizeof(E) : 1];
    for (Index r = 0; r < extent_.rows; r += block_.rows) {
      for (Index k = 0; k < extent_.depth; k += slab_depth_) {
        if constexpr (kInPairs) {
          const auto pairs = with_left([&](auto a) MARLX_INLINE_LAMBDA {
            return left_in_pairs(left, a.from(r, k), rows_at(r), depth_at(k));
          });
          multiply_slab(c, pairs, r, k);
        } else {
          multiply_slab(c, a_.as<T>().from(r, k), r, k);
        }
      }
    }
  }

 private:
  static constexpr bool kInPairs = kDepthOf<E> == 2;
  static constexpr Index kWidth = kPanelWidth<E>, kBlockSize = kBlockBytes / sizeof(E);
  static constexpr Index kWideBlockSize = kWideBlockBytes / sizeof(E);

  MARLX_INLINE auto with_left(auto body) const {
    if constexpr (kInPairs) {
      if (is_half(a_.dtype)) return body(a_.as<Bfloat16>());
    }
    return body(a_.as<T>());
  }

  Index rows_at(Index r) const { return smaller(block_.rows, extent_.rows - r); }
  Index depth_at(Index k) const { return smaller(block_.depth, extent_.depth - k); }
  Index width_at(Index n) const {
    return smaller(block_.columns, (n < readable_ ? readable_ : extent_.columns) - n);
  }

  // `a` is the left operand from (r, first).
  void multiply_slab(const Output<T>& c, Strided<E> a, Index r, Index first) const {
    alignas(kCacheLineBytes) E block[kBlockSize];
    E* const buffer = wide_block_ ? wide_block_ : block;
    const Index end = smaller(first + slab_depth_, extent_.depth);
    for (Index n = 0, width; n < extent_.columns; n += width) {
      width = width_at(n);
      for (Index k = first; k < end; k += block_.depth) {
        Panels<E> panels;
        if (packed_) {
          panels = Panels<E>::packed(packed_, extent_.depth).from(k, n);
        } else if (n < readable_) {
          panels = {reinterpret_cast<const E*>(b_.from(k, n).data), b_.row, kWidth};
        } else {
          panels = pack_panels(buffer, b_.from(k, n), depth_at(k), width);
        }
        Lookahead ahead(method_.is_cold ? right_after(k, n, first, end) : Region(),
                        method_.left_is_cold ? left_after(r, k, n) : Region());
        Output<T> to = c.from(r, n);
        if (k > 0) to.addend = to.rows;
        multiply_panels(to, a.from(0, k - first), panels, {rows_at(r), width, depth_at(k)}, ahead);
      }
    }
  }

  // The block of b that is used after (k, n), in the slab from `first` to `end`.
  Region right_after(Index k, Index n, Index first, Index end) const {
    const auto [rows, columns, depth] = extent_;
    if (is_shallow_ && b_.row == columns) {
      // These lie one after another, so each piece of one fetches its share of the next.
      const Index part = depth_at(k);
      return Region::stretch(b_.data, (k + part) * columns + n * part, width_at(n) * part);
    }
    if (k += block_.depth; k >= end) k = first, n += width_at(n);
    if (n == columns) k = end, n = 0;
    if (packed_) {
      // Panels that are used once are streams, which the hardware follows by itself.
      if (k == depth || rows <= kTileRows) return {};
      const Panels<E> next = Panels<E>::packed(packed_, depth).from(k, n);
      return Region::of(Strided<E>{next.data, next.panel, 1}, 0, 0, ceil_div(width_at(n), kWidth),
                        ceil_div(depth_at(k), kDepthOf<E>) * kWidth);
    }
    if (k < depth) return Region::of(b_, k, n, depth_at(k), width_at(n));
    // What follows a matrix in memory is the next weight set's, whose turn will come.
    return Region::stretch(b_.data, columns * depth, smaller(columns * depth, kBlockSize));
  }

  // Column n's share of the next block of a. After the last come the next tile's rows.
  Region left_after(Index r, Index k, Index n) const {
    const Index rows = rows_at(r), from = rows * n / extent_.columns;
    const Index count = rows * (n + width_at(n)) / extent_.columns - from;
    if (k += block_.depth; k >= extent_.depth) k = 0, r += rows;
    return with_left(
        [&](auto a) MARLX_INLINE_LAMBDA { return Region::of(a, r + from, k, count, depth_at(k)); });
  }

  const StoredMatrix a_;
  const Strided<S> b_;
  const void* const packed_;
  const Extent extent_;
  const Method& method_;
  Extent block_;
  Index slab_depth_;
  E* wide_block_ = nullptr;
  Index readable_ = 0;  // columns that are read in place
  bool is_shallow_;
};

template <class T, class S>
void multiply_dots(Output<T> c, Strided<T> a, Strided<S> b, Extent extent, bool is_cold) {
  constexpr Index kBlockSize = kBlockBytes / sizeof(T);
  const auto [rows, columns, depth] = extent;
  const Index strips = ceil_div(rows, kDotRows);
  // A single strip uses b only once, so it has no block to keep in L1 and no arithmetic to hide a
  // fetch. Long rows of b are then quickest left whole, and to the hardware. Longer sums than
  // these would lose accuracy.
  constexpr Index kMostStreamedDepth = 8192, kLeastStreamBytes = 3072;
  const Index most_depth = strips == 1 ? kMostStreamedDepth : kBlockSize / kDotColumns;
  const Index block_depth = equal_parts(depth, most_depth, kLanes<T>);
  const Index fitting = larger(kBlockSize / block_depth / kDotColumns, 1) * kDotColumns;
  const Index block_width = smaller(fitting, columns);
  const bool looks_ahead =
      is_cold && (strips > 1 || block_depth * Index{sizeof(S)} < kLeastStreamBytes);
  for (Index k = 0; k < depth; k += block_depth, c.addend = c.rows) {
    const Index part = smaller(block_depth, depth - k);
    for (Index n = 0; n < columns; n += block_width) {
      const Index width = smaller(block_width, columns - n);
      // Past the last column come the next depth's first ones, or the next weight set's.
      const bool wraps = n + width == columns && k + part < depth;
      const Index next_k = wraps ? k + part : k, next_n = wraps ? 0 : n + block_width;
      Lookahead ahead(looks_ahead ? Region::of(b, next_k, next_n, part, width) : Region());
      ahead.spread_over(strips * ceil_div(part, kDotTurnDepth<T>) * ceil_div(width, kDotColumns));
      for_each_height<kDotRows>(
          rows, strips, [&](auto count, Index first, Index end) MARLX_INLINE_LAMBDA {
            for (Index r = first; r < end; r += count) {
              dot_strip<T, count>(c.from(r, n), a.from(r, k), b.from(k, n), width, part, ahead);
            }
          });
    }
  }
}

// With a rounded to bfloat16, as a product of pairs has it. The number of rows decides between the
// two forms, and must not change a row's result. Not inlined, to keep the buffer off other stacks.
template <class T>
[[gnu::noinline]] void multiply_rounded_dots(Output<T> c, Strided<T> a, Strided<Bfloat16> b,
                                             Extent extent, bool is_cold) {
  constexpr Index kDepth = 1024;
  alignas(kCacheLineBytes) T rounded[kDotRows * kDepth];
  for (Index k = 0; k < extent.depth; k += kDepth, c.addend = c.rows) {
    const Index depth = smaller(kDepth, extent.depth - k);
    for (Index r = 0; r < extent.rows; r += kDotRows) {
      const Index rows = smaller(Index{kDotRows}, extent.rows - r);
      for (Index i = 0; i < rows; ++i) {
        for (Index j = 0; j < depth; j += kLanes<T>) {
          const Index count = smaller(Index{kLanes<T>}, depth - j);
          const auto values = simd::load_first(a.from(r + i, k + j).data, count);
          const auto words = simd::rounded_to_bfloat16(values) & 0xffff0000;
          simd::store(rounded + i * kDepth + j, simd::Floats(words));
        }
      }
      multiply_dots(c.from(r, 0), Strided<T>{rounded, kDepth, 1}, b.from(k, 0),
                    {rows, extent.columns, depth}, is_cold);
    }
  }
}

// Compares the two forms' costs, in FMA instructions. The weights were measured on Zen 5 for
// AVX-512, and on Zen 3 for the rest.
template <class T>
bool prefers_dots(Extent extent, bool in_pairs) {
  constexpr bool kWide = kVectorBytes == 64;
  constexpr Index kL = kLanes<T>, kTransposeRegister = 5;
  constexpr Index kHorizontalSum = kWide ? 2 : 4, kBlockSetUp = kWide ? 250 : 0;
  const auto [rows, columns, depth] = extent;
  // Dot products load more for each FMA, which costs them an eighth.
  const Index per_dot = ceil_div(depth, kL) * 9 / 8 + kHorizontalSum;
  const Index dots = rows * round_up(columns, kDotColumns) * per_dot;
  const Index steps = in_pairs ? ceil_div(depth, 2) : depth;
  return dots <
         kBlockSetUp + ceil_div(columns, kL) * steps * (larger(rows, 4) + kTransposeRegister);
}

// Whether a product of T and S can be one of pairs on this target.
template <class T, class S>
constexpr bool kHasPairs = kHasBfloat16Dots && simd::kIsFloat<T> && !std::is_same_v<S, Float16>;

template <class T, class S>
void multiply_serially(const Output<T>& c, const StoredMatrix& a, Strided<S> b, const void* packed,
                       Extent extent, const Method& method) {
  const bool is_free = !packed && !is_half(a.dtype);
  // Only the weights' gradients have a float32 b, and only they may round by their size.
  const bool is_small = !Half<S> && smaller(extent.rows, extent.depth) < kLeastForPairs;
  const bool in_pairs = method.in_pairs && !(is_free && is_small);
  if (is_free && a.column == 1 && b.row == 1 && prefers_dots<T>(extent, in_pairs)) {
    if constexpr (kHasPairs<T, S> && Half<S>) {
      if (in_pairs) return multiply_rounded_dots(c, a.as<T>(), b, extent, method.is_cold);
    }
    return multiply_dots(c, a.as<T>(), b, extent, method.is_cold);
  }
  if constexpr (kHasPairs<T, S>) {
    if (in_pairs) return Blocks<T, Pair, S>(a, b, packed, extent, method).multiply(c);
  }
  Blocks<T, T, S>(a, b, packed, extent, method).multiply(c);
}

}  // namespace

template <class T>
void pack(T* to, const StoredMatrix& b, Index depth, Index columns, const Method& method) {
  b.visit<T>([&]<class S>(Strided<S> matrix) {
    if constexpr (kHasPairs<T, S>) {
      if (method.in_pairs)
        return void(pack_panels(reinterpret_cast<Pair*>(to), matrix, depth, columns));
    }
    pack_panels(to, matrix, depth, columns);
  });
}

template <class T>
void multiply(const Output<T>& c, const StoredMatrix& a, const Right<T>& b, Extent extent,
              const Method& method) {
  const auto multiply_part = [&](int part, Index r, Index n, Index rows, Index columns) {
    Method own = method;
    if (own.wide_blocks) own.wide_blocks += part * kWideBlockBytes;
    const Index depth = extent.depth;
    const Index elements = ceil_div(depth, 1 + method.in_pairs);
    b.matrix.template visit<T>([&](auto matrix) {
      multiply_serially(c.from(r, n), a.from(r, 0), matrix.from(0, n),
                        b.packed ? b.packed + n * elements : nullptr, {rows, columns, depth}, own);
    });
  };
  if (method.threads.count == 1) return multiply_part(0, 0, 0, extent.rows, extent.columns);
  // Parts of a weight gradient's rows, or of a tile's panels, have their cache lines to themselves.
  // A wide gradient is cut like a tile, so that each thread packs only its share of b.
  const bool by_rows = a.column != 1 && extent.columns <= 2 * extent.rows;
  const Index size = by_rows ? extent.rows : extent.columns;
  const Index unit = by_rows ? kCacheLineBytes / sizeof(T) : kPanelWidth<T>;
  const Index units = ceil_div(size, unit);
  const int parts = worthwhile_parts(smaller(method.threads.count, units), 1,
                                     by_rows ? extent.depth : extent.rows,
                                     extent.columns * (by_rows ? extent.rows : extent.depth));
  in_parallel(parts, method.threads, [&](int part) {
    const Index first = units * part / parts * unit;
    const Index count = smaller(units * (part + 1) / parts * unit, size) - first;
    by_rows ? multiply_part(part, first, 0, count, extent.columns)
            : multiply_part(part, 0, first, extent.rows, count);
  });
}

template <class T>
void multiply_gathered(const Output<T>& c, Gathered<T> a, Rows<const T> b, Extent extent) {
  constexpr int kNarrowRows = 8;  // for lack of general registers
  constexpr Index kRightBytes = kBlockBytes / 2, kMostDepth = 256;
  for (Index n = 0; n < extent.columns; n += kPanelWidth<T>) {
    const Index width = smaller(kPanelWidth<T>, extent.columns - n);
    const Index fitting = kRightBytes / sizeof(T) / round_up(width, kLanes<T>);
    const Index block_depth = equal_parts(extent.depth, smaller(larger(fitting, 96), kMostDepth));
    Output<T> to = c.from(0, n);
    for (Index k = 0; k < extent.depth; k += block_depth, to.addend = to.rows) {
      Index r = 0;
      const auto take_tiles = [&]<int kRows, int kVectors>() MARLX_INLINE_LAMBDA {
        for (; r + kRows <= extent.rows; r += kRows) {
          gathered_tile<T, kRows, kVectors>(to.from(r, 0), a.from(r, k), b.from(k, n), width,
                                            smaller(block_depth, extent.depth - k));
        }
      };
      if (width <= kLanes<T>) take_tiles.template operator()<kNarrowRows, 1>();
      take_tiles.template operator()<kTileRows, kPanelVectors>();
      take_tiles.template operator()<kTileRows / 2, kPanelVectors>();
      take_tiles.template operator()<1, kPanelVectors>();
    }
  }
}

template void multiply_gathered(const Output<float>&, Gathered<float>, Rows<const float>, Extent);
template void multiply_gathered(const Output<double>&, Gathered<double>, Rows<const double>,
                                Extent);
template void pack(float*, const StoredMatrix&, Index, Index, const Method&);
template void pack(double*, const StoredMatrix&, Index, Index, const Method&);
template void multiply(const Output<float>&, const StoredMatrix&, const Right<float>&, Extent,
                       const Method&);
template void multiply(const Output<double>&, const StoredMatrix&, const Right<double>&, Extent,
                       const Method&);

}  // namespace marlx::cpu::MARLX_TARGET

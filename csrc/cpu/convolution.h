// A convolution as the shared matrix product, on a tile of images whose lines are their pixels.
//
// The patches under a chunk of output pixels are copied side by side, where they stay in cache. A
// patch runs over the kernel's rows, then its columns, then the channels, so each row is one copy.
#pragma once

#include "cpu/elementwise.h"
#include "cpu/matmul.h"
#include "cpu/transpose.h"

namespace marlx::cpu::MARLX_TARGET {

template <class T>
class Convolution {
 public:
  Convolution() = default;
  // Backward may do without the product with the weights, or without their gradient.
  Convolution(const Stage& stage, Index channels, Dtype dtype, const Method& method,
              bool is_forward, bool multiplies, Arena& arena)
      : stage_(&stage),
        channels_(channels),
        taps_(stage.convolution.down.kernel * stage.convolution.across.kernel),
        is_forward_(is_forward) {
    const Index out = stage.width;
    const bool is_plain = !is_half(dtype) && stage.weight->in == 1;
    widened_ = arena.take<T>(multiplies && !is_plain ? out * depth() : 0);
    ordered_ = arena.take<T>(depth() * out);
    const Index size = is_forward ? packed_size<T>(depth(), out, method)
                                  : packed_size<T>(out, depth(), method);
    packed_ = multiplies ? arena.take<T>(size) : nullptr;
  }

  // Of the patches, whose rows have room for a whole register past their end.
  static Index patch_stride(Index depth) { return padded<T>(depth + kLanes<T>); }
  static Index chunk_lines(Index depth) {
    constexpr Index kChunkBytes = 24 * 1024, kLeast = 16 * kTileRows, kMost = 32 * kTileRows;
    const Index fitting = kChunkBytes / sizeof(T) / patch_stride(depth);
    return smaller(larger(fitting / (2 * kTileRows) * 2 * kTileRows, kLeast), kMost);
  }
  Index depth() const { return taps_ * channels_; }

  void select_weights(const StoredMatrix& weight, const Method& method) {
    has_gradient_ = false;
    if (!packed_) return;
    const Index out = stage_->width;
    Rows<const T> plain{static_cast<const T*>(weight.data), weight.row};
    if (is_half(weight.dtype) || weight.column != 1) {
      for (Index o = 0; o < out; ++o) {
        read_stored(widened_ + o * depth(), weight.from(o, 0).data, weight.dtype, depth(),
                    weight.column);
      }
      plain = {widened_, depth()};
    }
    for (Index c = 0; c < channels_; ++c) {
      transpose<T>({ordered_ + c * out, channels_ * out}, plain.from(0, c * taps_), out, taps_);
    }
    is_forward_ ? pack(packed_, ordered(), depth(), out, method)
                : pack(packed_, ordered().transposed(), out, depth(), method);
  }

  void forward(Rows<T> y, const T* images, Index count, const T* bias, T* patches,
               const Method& method) const {
    for_each_chunk(count, patches, [&](Rows<T> chunk, Index first, Index lines) {
      copy_patches(chunk, images, first, lines);
      multiply(Output<T>::with_bias(y.from(first), bias), chunk, {ordered(), packed_},
               {lines, stage_->width, depth()}, method);
    });
  }

  // Adds to the images' gradient.
  void backward(T* d_images, Rows<const T> dy, Index count, T* patches, const Method& method) const {
    for_each_chunk(count, patches, [&](Rows<T> chunk, Index first, Index lines) {
      multiply<T>({chunk, {}}, dy.from(first), {ordered().transposed(), packed_},
                  {lines, depth(), stage_->width}, method);
      add_patches(d_images, chunk, first, lines);
    });
  }

  // The weights are packed by now, so their gradient is summed in the place of `ordered_`.
  void add_to_gradient(Rows<const T> dy, const T* images, Index count, T* patches,
                       const Method& method) {
    for_each_chunk(count, patches, [&](Rows<T> chunk, Index first, Index lines) {
      copy_patches(chunk, images, first, lines);
      multiply(Output<T>::adding_if(has_gradient_, {ordered_, stage_->width}),
               StoredMatrix(chunk).transposed(), {dy.from(first)}, {depth(), stage_->width, lines},
               method);
      has_gradient_ = true;
    });
  }

  // In the order of torch's weights.
  void write_gradient(T* to) const {
    const Index out = stage_->width;
    for (Index c = 0; c < channels_; ++c) {
      transpose<T>({to + c * taps_, depth()}, {ordered_ + c * out, channels_ * out}, taps_, out);
    }
  }

 private:
  StoredMatrix ordered() const { return Rows<T>{ordered_, stage_->width}; }

  template <class Body>
  void for_each_chunk(Index images, T* patches, Body body) const {
    const Index total = images * stage_->lines;
    const Index size = equal_parts(total, chunk_lines(depth()), kTileRows);
    for (Index first = 0; first < total; first += size) {
      body({patches, patch_stride(depth())}, first, smaller(size, total - first));
    }
  }

  // The part of one patch that lies inside its image.
  struct Overlap {
    Index in_images, in_patch;  // where it starts
    Index rows, length;
    bool is_whole;
  };

  // Calls body(i, overlap) for the output pixels from `first`, which count through the images.
  template <class Body>
  MARLX_INLINE void for_each_patch(Index first, Index lines, Body body) const {
    const auto [down, across] = stage_->convolution;
    const Index channels = channels_;
    Index image = first / stage_->lines, y = first % stage_->lines / across.outputs;
    Index x = first % across.outputs;
    for (Index i = 0; i < lines;) {
      const Index top = y * down.stride - down.padding, above = larger(-top, 0);
      const Index rows = smaller(down.kernel, down.inputs - top) - above;
      const Index row_start = (image * down.inputs + top + above) * across.inputs;
      for (; x < across.outputs && i < lines; ++x, ++i) {
        const Index left = x * across.stride - across.padding, before = larger(-left, 0);
        const Index columns = smaller(across.kernel, across.inputs - left) - before;
        body(i, Overlap{(row_start + left + before) * channels,
                        (above * across.kernel + before) * channels, columns > 0 ? rows : 0,
                        columns * channels, rows == down.kernel && columns == across.kernel});
      }
      x = 0;
      if (++y == down.outputs) y = 0, ++image;
    }
  }

  [[gnu::noinline]] void copy_patches(Rows<T> to, const T* images, Index first, Index lines) const {
    const Index image_row = stage_->convolution.across.inputs * channels_;
    const Index patch_row = stage_->convolution.across.kernel * channels_, size = depth();
    for_each_patch(first, lines, [=](Index i, Overlap overlap) MARLX_INLINE_LAMBDA {
      if (!overlap.is_whole) zero_row(to[i], size);
      for (Index r = 0; r < overlap.rows; ++r) {
        const T* from = images + overlap.in_images + r * image_row;
        T* place = to[i] + overlap.in_patch + r * patch_row;
        // The last register ends in zeros, which are right unless the next row overwrites them.
        across<T, 1>(overlap.length, [=](auto span) MARLX_INLINE_LAMBDA {
          simd::store(place + span.start, span.load(from).part[0]);
        });
      }
    });
  }

  [[gnu::noinline]] void add_patches(T* images, Rows<const T> from, Index first,
                                     Index lines) const {
    const Index image_row = stage_->convolution.across.inputs * channels_;
    const Index patch_row = stage_->convolution.across.kernel * channels_;
    for_each_patch(first, lines, [=](Index i, Overlap overlap) MARLX_INLINE_LAMBDA {
      for (Index r = 0; r < overlap.rows; ++r) {
        add_row(images + overlap.in_images + r * image_row,
                from[i] + overlap.in_patch + r * patch_row, overlap.length);
      }
    });
  }

  const Stage* stage_;
  Index channels_, taps_;
  T *widened_, *packed_;
  T* ordered_;  // [depth, out], in the order of a patch
  bool is_forward_, has_gradient_;
};

}  // namespace marlx::cpu::MARLX_TARGET

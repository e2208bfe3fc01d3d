// A convolution as a matrix product, on a tile of images whose lines are their pixels.
//
// Its left operand has a row for each output pixel: the patch of the image under that pixel. The
// register tiles read the patches where they lie, through two tables of offsets. Only the images'
// gradient goes through patches in scratch, a chunk at a time.
#pragma once

#include "cpu/elementwise.h"
#include "cpu/matmul.h"
#include "cpu/transpose.h"

namespace marlx::cpu::MARLX_TARGET {

// A tile's images. Each has its channels together, or else each channel's pixels.
template <class T>
struct Images {
  const T* const* starts;
  Index count;
  bool is_planar;
};

template <class T>
class Convolution {
 public:
  Convolution() = default;
  Convolution(const Stage& stage, Index channels, Index tile_rows, Dtype dtype,
              const Method& method, bool is_forward, bool gives_input_gradient, Arena& arena)
      : stage_(&stage), channels_(channels), is_forward_(is_forward) {
    const auto [down, across] = stage.convolution;
    const Index out = stage.width;
    taps_ = down.kernel * across.kernel;
    height_ = down.inputs + 2 * margin(down), width_ = across.inputs + 2 * margin(across);
    const bool is_plain = !is_half(dtype) && stage.weight->in == 1;
    const bool is_padded = down.padding > 0 || across.padding > 0;
    const Index stride = out <= kPanelWidth<T> ? round_up(out, kLanes<T>) : padded<T>(out);
    by_depth_ = {arena.take<T>(depth() * stride), stride};
    reordered_ = arena.take<T>(gives_input_gradient || !is_plain ? out * depth() : 0);
    packed_ = gives_input_gradient ? arena.take<T>(packed_size<T>(out, depth(), method)) : nullptr;
    padded_ = is_padded ? arena.take<T>(tile_rows * height_ * width_ * channels) : nullptr;
    within_patch_ = arena.take<Index>(depth());
  }

  // Scratch for `backward`, in elements.
  static Index patches_size(Index depth, Index lines) {
    return smaller(chunk_lines(depth), lines) * padded<T>(depth);
  }

  void select_weights(const StoredMatrix& weight, const Method& method) {
    has_gradient_ = false;
    if (!is_forward_ && !packed_) return;
    const Index out = stage_->width;
    Rows<const T> plain{static_cast<const T*>(weight.data), weight.row};
    if (is_half(weight.dtype) || weight.column != 1) {
      for (Index o = 0; o < out; ++o) {
        read_stored(reordered_ + o * depth(), weight.from(o, 0).data, weight.dtype, depth(),
                    weight.column);
      }
      plain = {reordered_, depth()};
    }
    // The tiles read whole registers, and what scratch held before could be slow denormals.
    if (out % kLanes<T> != 0) zero_row(by_depth_.data, depth() * by_depth_.stride);
    transpose(by_depth_, plain, out, depth());
    if (!packed_) return;
    // With the channels innermost, a patch is added to its image a row at a time.
    for (Index c = 0; c < channels_; ++c) {
      copy_values<T>({taps_, out}, {reordered_ + c * out, channels_ * out},
                     by_depth_.from(c * taps_));
    }
    pack(packed_, reordered(), out, depth(), method);
  }

  void forward(Rows<T> y, const Images<T>& images, const T* bias) const {
    for_each_chunk(images, [&](Gathered<T> patches, Index first, Index lines) {
      multiply_gathered<T>(Output<T>::with_bias(y.from(first), bias), patches, by_depth_,
                           {lines, stage_->width, depth()});
    });
  }

  // Backward has no other use for `by_depth_`, so the weights' gradient is summed there. A whole
  // register must be readable at dy's end.
  void add_to_gradient(Rows<const T> dy, const Images<T>& images) {
    for_each_chunk(images, [&](Gathered<T> patches, Index first, Index lines) {
      multiply_gathered<T>(Output<T>::adding_if(has_gradient_, by_depth_), patches.transposed(),
                           dy.from(first), {depth(), stage_->width, lines});
      has_gradient_ = true;
    });
  }
  void write_gradient(T* to) const {
    transpose<T>({to, depth()}, by_depth_, depth(), stage_->width);
  }

  // Adds to the gradient of `count` images, which have their channels together.
  void backward(T* d_images, Rows<const T> dy, Index count, T* scratch,
                const Method& method) const {
    const Rows<T> patches{scratch, padded<T>(depth())};
    const Index total = count * stage_->lines;
    const Index size = equal_parts(total, chunk_lines(depth()), kTileRows);
    for (Index first = 0; first < total; first += size) {
      const Index lines = smaller(size, total - first);
      multiply<T>({patches, {}}, dy.from(first), {reordered(), packed_},
                  {lines, depth(), stage_->width}, method);
      add_patches(d_images, patches, first, lines);
    }
  }

 private:
  static constexpr Index kMostLines = 32 * kTileRows;

  // Patches that lie wholly in a wider padding can all share its innermost part.
  static Index margin(const Sliding& axis) { return smaller(axis.padding, axis.kernel); }
  static Index padded_start(const Sliding& axis, Index output) {
    const Index start = output * axis.stride - axis.padding + margin(axis);
    return smaller(larger(start, 0), axis.inputs + 2 * margin(axis) - axis.kernel);
  }
  // Those of `backward`, which should stay in the L1 cache.
  static Index chunk_lines(Index depth) {
    constexpr Index kBytes = 16 * 1024, kLeastLines = 4 * kTileRows;
    const Index fitting = kBytes / sizeof(T) / padded<T>(depth) / kTileRows * kTileRows;
    return smaller(larger(fitting, kLeastLines), kMostLines);
  }

  Index depth() const { return taps_ * channels_; }
  StoredMatrix reordered() const {
    return StoredMatrix(Rows<T>{reordered_, stage_->width}).transposed();
  }

  // Calls body(i, image, y, x) for the output pixels from `first`, which count through the images.
  template <class Body>
  MARLX_INLINE void for_each_pixel(Index first, Index lines, Body body) const {
    const auto [down, across] = stage_->convolution;
    Index image = first / stage_->lines, y = first % stage_->lines / across.outputs;
    for (Index i = 0, x = first % across.outputs; i < lines; x = 0) {
      for (; x < across.outputs && i < lines; ++x, ++i) body(i, image, y, x);
      if (++y == down.outputs) y = 0, ++image;
    }
  }

  // Calls body(patches, first output pixel, their number). A patch is in the order of the weights.
  template <class Body>
  void for_each_chunk(const Images<T>& images, Body body) const {
    const auto [down, across] = stage_->convolution;
    const Index pixel = images.is_planar ? 1 : channels_, width = width_;
    const Index channel = images.is_planar ? height_ * width : 1;
    Index* offset = within_patch_;
    for (Index c = 0; c < channels_; ++c) {
      for (Index y = 0; y < down.kernel; ++y) {
        for (Index x = 0; x < across.kernel; ++x) *offset++ = c * channel + (y * width + x) * pixel;
      }
    }
    if (padded_) pad(images);
    const T* const base = padded_ ? padded_ : images.starts[0];
    const Index total = images.count * stage_->lines, size = equal_parts(total, kMostLines, 24);
    for (Index first = 0; first < total; first += size) {
      const Index lines = smaller(size, total - first);
      Index corners[kMostLines];
      for_each_pixel(first, lines, [&](Index i, Index image, Index y, Index x) MARLX_INLINE_LAMBDA {
        const Index start =
            padded_ ? image * height_ * width * channels_ : images.starts[image] - base;
        corners[i] = start + (padded_start(down, y) * width + padded_start(across, x)) * pixel;
      });
      body(Gathered<T>{base, corners, within_patch_}, first, lines);
    }
  }

  [[gnu::noinline]] void pad(const Images<T>& images) const {
    const auto [down, across] = stage_->convolution;
    const Index planes = images.is_planar ? channels_ : 1, pixel = channels_ / planes;
    const Index length = across.inputs * pixel, plane = height_ * width_ * pixel;
    zero_row(padded_, images.count * planes * plane);
    T* to = padded_ + (margin(down) * width_ + margin(across)) * pixel;
    for (Index image = 0; image < images.count; ++image) {
      for (Index p = 0; p < planes; ++p, to += plane) {
        copy_values<T>({down.inputs, length}, {to, width_ * pixel},
                       {images.starts[image] + p * down.inputs * length, length});
      }
    }
  }

  [[gnu::noinline]] void add_patches(T* images, Rows<const T> from, Index first,
                                     Index lines) const {
    const auto [down, across] = stage_->convolution;
    const Index channels = channels_;
    for_each_pixel(first, lines, [=](Index i, Index image, Index y, Index x) MARLX_INLINE_LAMBDA {
      const Index top = y * down.stride - down.padding, left = x * across.stride - across.padding;
      const Index before = larger(-left, 0);
      const Index columns = smaller(across.kernel, across.inputs - left) - before;
      const Index end = columns > 0 ? smaller(down.kernel, down.inputs - top) : 0;
      for (Index r = larger(-top, 0); r < end; ++r) {
        const Index pixel = (image * down.inputs + top + r) * across.inputs + left + before;
        add_row(images + pixel * channels, from[i] + (r * across.kernel + before) * channels,
                columns * channels);
      }
    });
  }

  const Stage* stage_;
  Index channels_, taps_;
  Index height_, width_;  // of an image with its margins
  Rows<T> by_depth_;      // the weights, transposed
  T *reordered_, *packed_, *padded_;
  Index* within_patch_;
  bool is_forward_, has_gradient_;
};

}  // namespace marlx::cpu::MARLX_TARGET

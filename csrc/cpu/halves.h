// bfloat16 and float16 in memory, float32 in registers: simd.h's loads and stores, converting.
#pragma once

#include "cpu/simd.h"

#if defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#include <arm_neon.h>
#endif

namespace marlx::cpu::MARLX_TARGET {

enum class Bfloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};
// A bfloat16 on its way to a dot product, for which a denormal number is as good as zero.
enum class PairHalf : std::uint16_t {};
// Two bfloat16 that are neighbours along a product's depth, the first in the low bits.
using Pair = std::uint32_t;

template <class S>
concept Half = std::is_enum_v<S>;

namespace simd {

using Floats = Register<float>;
using Words = Bits<float>;
using Halves = VectorOf<std::uint16_t, kVectorBytes / 2>::Type;

// The nearest bfloat16, ties to even, in the high half of each word.
MARLX_INLINE Words rounded_to_bfloat16(Floats value) {
  const Words bits = Words(value);
  return value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
}

MARLX_INLINE Floats widen(Bfloat16, Halves halves) {
#if defined(MARLX_AVX2)  // GCC would extend each half of the register by itself
  return Floats(Words(_mm256_cvtepu16_epi32(__m128i(halves))) << 16);
#elif defined(MARLX_AVX512)
  return Floats(Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(halves))) << 16);
#else
  return Floats(__builtin_convertvector(halves, Words) << 16);
#endif
}

MARLX_INLINE Halves narrow(Bfloat16, Floats value) {
  return __builtin_convertvector(rounded_to_bfloat16(value) >> 16, Halves);
}

MARLX_INLINE Halves narrow(PairHalf, Floats value) {
#if defined(__AVX512BF16__)
  return Halves(_mm512_cvtneps_pbh(value));
#else
  return narrow(Bfloat16{}, value);
#endif
}

// The portable forms move float16's fields by 13 bits, and its exponent by the biases' difference.
constexpr std::uint32_t kRebias = (127 - 15) << 23, kInfinity = 0xff << 23;

MARLX_INLINE Floats widen(Float16, Halves halves) {
#if defined(MARLX_AVX2)
  return _mm256_cvtph_ps(__m128i(halves));
#elif defined(MARLX_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves));
#else
  const Words bits = __builtin_convertvector(halves, Words), size = bits & 0x7fff;
  const Words normal = (size << 13) + kRebias;
  const Words subnormal = Words(Floats(normal + (1 << 23)) - 0x1p-14f);
  const Words wide = size >= 0x7c00 ? normal | kInfinity : size < 0x400 ? subnormal : normal;
  return Floats(wide | (bits & 0x8000) << 16);
#endif
}

MARLX_INLINE Halves narrow(Float16, Floats value) {
#if defined(MARLX_AVX2)
  return Halves(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(MARLX_AVX512)
  return Halves(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words size = Words(value) & 0x7fffffff;
  const Words normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
  // Beside 0.5, float32's last place is float16's smallest step, so the sum does the rounding.
  const Words subnormal = Words(Floats(size) + 0.5f) - Words(broadcast(0.5f));
  const Words finite = Floats(size) < 0x1p-14f ? subnormal : normal;
  const Words beyond = size > kInfinity ? broadcast(0x7e00u) : broadcast(0x7c00u);
  const Words bits = Floats(size) < 0x1p16f ? finite : beyond;
  return __builtin_convertvector(bits | (Words(value) >> 16 & 0x8000), Halves);
#endif
}

template <Half S>
MARLX_INLINE Floats load(const S* from) {
  Halves halves;
  memcpy(&halves, from, sizeof halves);
  return widen(S{}, halves);
}

template <Half S>
MARLX_INLINE void store(S* to, Floats value) {
  const Halves halves = narrow(S{}, value);
  memcpy(to, &halves, sizeof halves);
}

template <Half S>
MARLX_INLINE Floats load_first(const S* from, Index count) {
  if (count == kLanes<float>) return load(from);
#if defined(MARLX_AVX512)
  return widen(S{}, Halves(_mm256_maskz_loadu_epi16(first_lanes<float>(count), from)));
#elif defined(MARLX_AVX2)
  // Masks count words, so an odd last element is added by itself.
  const Floats words = load_first(reinterpret_cast<const float*>(from), count / 2);
  Halves halves, lane;
  memcpy(&halves, &words, sizeof halves);
  MARLX_UNROLL
  for (int i = 0; i < kLanes<float>; ++i) lane[i] = static_cast<std::uint16_t>(i);
  const Halves last = Halves{} + static_cast<std::uint16_t>(from[count - 1]);
  return widen(S{}, lane == static_cast<std::uint16_t>(count - 1) ? last : halves);
#else
  Halves halves{};
  MARLX_UNROLL
  for (int i = 0; i < kLanes<float>; ++i) {
    if (i < count) halves[i] = static_cast<std::uint16_t>(from[i]);
  }
  return widen(S{}, halves);
#endif
}

template <Half S>
MARLX_INLINE void store_first(S* to, Floats value, Index count) {
#if defined(MARLX_AVX512)
  _mm256_mask_storeu_epi16(to, first_lanes<float>(count), __m256i(narrow(S{}, value)));
#else
  if (count == kLanes<float>) return store(to, value);
  store_in_pieces<sizeof(S)>(to, narrow(S{}, value), count * sizeof(S));
#endif
}

template <Half S, class OffsetOf>
MARLX_INLINE Floats load_blocks(const S* from, OffsetOf offset_of) {
  VectorOf<std::uint64_t, kVectorBytes / 2>::Type blocks;
  MARLX_UNROLL
  for (int j = 0; j < kBlocks; ++j) {
    std::uint64_t block;
    memcpy(&block, from + offset_of(j), sizeof block);
    blocks[j] = block;
  }
  return widen(S{}, Halves(blocks));
}

// The first `count` lanes, from elements of any type that lie `stride` apart.
template <class S>
MARLX_INLINE auto load_strided(const S* from, Index stride, Index count) {
  S lanes[kLanes<std::conditional_t<Half<S>, float, S>>] = {};
  for (Index i = 0; i < count; ++i) lanes[i] = from[i * stride];
  return load(lanes);
}

// S is where the values were loaded from: bfloat16 needs no rounding.
template <class S>
MARLX_INLINE Register<Pair> pair_up(Floats first, Floats second) {
  if constexpr (std::is_same_v<S, Bfloat16>) return Words(first) >> 16 | Words(second);
#if defined(__AVX512BF16__)
  const Words lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const __m512i sources = __m512i(lane | (lane + 16) << 16);
  return Words(_mm512_permutexvar_epi16(sources, __m512i(_mm512_cvtne2ps_pbh(second, first))));
#else
  return rounded_to_bfloat16(first) >> 16 | (rounded_to_bfloat16(second) & 0xffff0000);
#endif
}

template <class V>
MARLX_INLINE V multiply_add(V sum, V a, V b) {
  return sum + a * b;
}

// Adds both of each lane's products. The instructions take denormal numbers for zero.
MARLX_INLINE Floats multiply_add(Floats sum, Register<Pair> a, Register<Pair> b) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  return vbfdotq_f32(sum, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
#else
  return sum + Floats(a << 16) * Floats(b << 16) + Floats(a & 0xffff0000) * Floats(b & 0xffff0000);
#endif
}

}  // namespace simd
}  // namespace marlx::cpu::MARLX_TARGET

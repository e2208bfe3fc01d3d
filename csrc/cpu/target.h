// The instruction set that this translation unit is compiled for.
//
// The build compiles csrc/cpu once per target, with MARLX_TARGET naming a namespace of its own.
// Use no out-of-line standard library code here: the linker would merge it across targets.
#pragma once

#include "core/base.h"

namespace marlx::cpu::MARLX_TARGET {

#if defined(__AVX512F__)
#define MARLX_AVX512
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
#define MARLX_AVX2
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined( \
    MARLX_BASELINE_BYTES)  // lets tests run AVX-512's tiles, and its bfloat16 pairs, anywhere
constexpr int kVectorBytes = MARLX_BASELINE_BYTES, kRegisters = 32;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) || \
    defined(MARLX_BASELINE_BYTES)
constexpr bool kHasBfloat16Dots = true;
#else
constexpr bool kHasBfloat16Dots = false;
#endif

constexpr Index kCacheLineBytes = 64;
// What weights can count on of a 512 KiB L2 cache, the smallest in current servers.
constexpr Index kCachedBytes = 384 * 1024;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

}  // namespace marlx::cpu::MARLX_TARGET

#define MARLX_UNROLL _Pragma("GCC unroll 16")
#define MARLX_INLINE_LAMBDA __attribute__((always_inline))

#include "cpu/kernels.h"

#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/vec.h"

namespace marlx::cpu::MARLX_TARGET {
namespace {

Index fma_burst(Index iterations, Threads threads) {
  // Vec stays in registers only as far as its loops are unrolled.
  constexpr int kChains = kRegisters == 32 ? 16 : 12;
  using Chains = Vec<float, kChains>;
  in_parallel(threads.count, threads, [=](int) {
    // Volatile, and a different start for each chain, so that the compiler can fold nothing.
    volatile float half = 0.5f;
    const Chains factor(half);
    Chains sums =
        Chains::build([&](int i) { return simd::broadcast(half * static_cast<float>(i)); });
    for (Index i = 0; i < iterations; ++i) sums = sums * factor + factor;
    half = sums.sum();
  });
  return 2 * kChains * kLanes<float> * iterations * threads.count;
}

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels = {{mlp_forward, mlp_backward, recurrent_forward, recurrent_backward,
                           kCpuCheckpoints, network_forward, network_backward},
                          fma_burst};

}  // namespace marlx::cpu::MARLX_TARGET

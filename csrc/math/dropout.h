// Dropout's random numbers. Each is a function of its row's key and its place, so backward draws
// the same ones again, whichever thread does it. marlx/_ops/stages.py has the same in plain torch.
#pragma once

#include "core/base.h"

namespace marlx::math {

class Dropout {
 public:
  // `probability` is below 1. `stage` tells apart the dropouts that use one key.
  MARLX_INLINE Dropout(double probability, std::uint64_t key, int stage)
      : threshold(static_cast<std::int32_t>(probability * 0x1p31)),
        low_(static_cast<std::uint32_t>(key)),
        high_(static_cast<std::uint32_t>(key >> 32) ^ (stage * kGolden)) {}

  // 31 random bits for each place, where Words is a 32-bit word or a vector of them.
  template <class Words>
  MARLX_INLINE Words draw(Words places) const {
    Words x = places * kGolden + low_;
    x = (x ^ (x >> 16)) * 0x85ebca6bu ^ high_;
    x = (x ^ (x >> 13)) * 0xc2b2ae35u;
    return ((x ^ (x >> 16)) * kGolden) >> 1;
  }

  const std::int32_t threshold;  // a value whose draw is lower is dropped

 private:
  static constexpr std::uint32_t kGolden = 0x9e3779b1u;
  const std::uint32_t low_, high_;
};

}  // namespace marlx::math

// The scratch matrices of one thread, which the stages take and give back as a tile passes them.
#pragma once

#include "core/network.h"
#include "cpu/matrix.h"

namespace marlx::cpu::MARLX_TARGET {

// A rehearsal, which takes and releases in the order of the real passes, finds the sizes.
template <class T>
class TilePool {
 public:
  // Always the lowest that is free, which is the likeliest to be in cache.
  int take(Index size) {
    int slot = 0;
    while (slot < count_ && is_taken_[slot]) ++slot;
    if (slot == count_) sizes_[count_] = 0, data_[count_++] = nullptr;
    sizes_[slot] = larger(sizes_[slot], size);
    is_taken_[slot] = true;
    return slot;
  }
  void release(int slot) {
    if (slot >= 0) is_taken_[slot] = false;
  }

  // Ends the rehearsal.
  void allocate(Arena& arena) {
    for (int slot = 0; slot < count_; ++slot) data_[slot] = arena.take<T>(sizes_[slot]);
  }
  T* operator[](int slot) const { return data_[slot]; }

 private:
  // Each stage's result and gradient, and what one stage needs besides.
  static constexpr int kMostSlots = 2 * NetworkProblem::kMaxStages + Stage::kMaxSources;

  int count_ = 0;
  bool is_taken_[kMostSlots];
  Index sizes_[kMostSlots];
  T* data_[kMostSlots];
};

}  // namespace marlx::cpu::MARLX_TARGET

// Softmax over `count` scores, which load(j) gives and store(j, value) replaces.
#pragma once

#include "math/elementary.h"

namespace marlx::math {

// With `may_see_nothing`, scores that are all -infinity give zeros and not NaN.
template <class V, class Load, class Store>
MARLX_INLINE void softmax(Index count, bool may_see_nothing, Load load, Store store) {
  V largest = V(-INFINITY), total = V(0);
  for (Index j = 0; j < count; ++j) largest = at_least(largest, load(j));
  const auto sees_nothing = largest <= V(-INFINITY);
  if (may_see_nothing) {
    largest = select(sees_nothing, V(0), largest);
    total = select(sees_nothing, V(1), total);
  }
  for (Index j = 0; j < count; ++j) {
    const V weight = math::exp(load(j) - largest);
    total = total + weight;
    store(j, weight);
  }
  const V inverse = V(1) / total;
  for (Index j = 0; j < count; ++j) store(j, load(j) * inverse);
}

// A score's gradient. `expected` is the sum of `weight * grad` over all the scores.
template <class V>
MARLX_INLINE V softmax_backward(V weight, V grad, V expected) {
  return weight * (grad - expected);
}

}  // namespace marlx::math

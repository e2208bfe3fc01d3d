// What the bindings need from a device.
#pragma once

#include "core/mlp.h"
#include "core/network.h"
#include "core/recurrent.h"
#include "core/threads.h"

namespace marlx {

// Scratch memory on the tensors' device, owned by the caller.
class Workspace {
 public:
  static constexpr Index kAlignment = 64;

  // Uninitialised, aligned, and valid until the kernel has run. Only the thread that entered the
  // backend may call this. Throws when memory runs out.
  virtual void* take(Index bytes) = 0;

 protected:
  ~Workspace() = default;
};

struct Context {
  Workspace& workspace;
  Threads threads{};        // CPU
  int device = 0;           // CUDA
  void* stream = nullptr;   // CUDA
  bool allow_tf32 = false;  // CUDA
};

// Results repeat bit for bit on one backend at equal `threads.count`. Errors are thrown.
struct Backend {
  void (*mlp_forward)(const MlpProblem&, const Context&);
  void (*mlp_backward)(const MlpProblem&, const Context&);
  void (*recurrent_forward)(const RecurrentProblem&, const Context&);
  void (*recurrent_backward)(const RecurrentProblem&, const Context&);
  Checkpoints checkpoints;
  // Null on CUDA.
  void (*network_forward)(const NetworkProblem&, const Context&) = nullptr;
  void (*network_backward)(const NetworkProblem&, const Context&) = nullptr;
};

}  // namespace marlx

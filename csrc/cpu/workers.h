// Runs a kernel: one worker per part of the split, each with scratch of its own.
#pragma once

#include "core/backend.h"
#include "cpu/gradients.h"
#include "cpu/work.h"

namespace marlx::cpu::MARLX_TARGET {

// Calls body(part, arena) in parallel, on equal blocks of `bytes`. Returns arena_of(part).
template <class Body>
auto with_scratch(const Split& split, const Context& context, Index bytes, Body body) {
  char* block = static_cast<char*>(context.workspace.take(bytes * split.parts()));
  const auto arena_of = [=](int part) { return Arena(block + part * bytes); };
  in_parallel(split.parts(), split.threads(), [&](int part) { body(part, arena_of(part)); });
  return arena_of;
}

// A Worker is built from (problem, split, arena), which must not touch the memory, and is called
// with each of its runs.
template <class Worker, class Problem>
void run_forward(const Problem& problem, const Context& context) {
  const Split split(problem.team, context.threads, work_of(problem), Direction::kForward);
  Arena measure;
  Worker(problem, split, measure);
  with_scratch(split, context, measure.used(), [&](int part, Arena arena) {
    Worker worker(problem, split, arena);
    split.for_each_run(part, [&](const Run& run) { worker(run); });
  });
}

// Here the Worker is called with each run and with its share of the gradients, which
// list_gradients(gradients) registers.
template <class Worker, class T, class Problem, class List>
void run_backward(const Problem& problem, const Context& context, List list_gradients) {
  using Part = typename Gradients<T>::Part;
  const Split split(problem.team, context.threads, work_of(problem), Direction::kBackward);
  Gradients<T> gradients(split, problem.dtype);
  list_gradients(gradients);
  Arena measure;
  Part(gradients, measure);
  Worker(problem, split, measure);
  gradients.merge(with_scratch(split, context, measure.used(), [&](int part, Arena arena) {
    Part share(gradients, arena);
    Worker worker(problem, split, arena);
    split.for_each_run(part, [&](const Run& run) {
      share.begin_run(run);
      worker(run, share);
      share.end_run();
    });
  }));
}

}  // namespace marlx::cpu::MARLX_TARGET

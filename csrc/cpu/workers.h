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

// Lets a thread that is done take the runs that another has not begun, as when that woke late or
// shares its core. A run is the same work on any thread, so bits still repeat.
class RunClaims {
 public:
  RunClaims(const Split& split, Work work) : split_(split) {
    const Team& team = split.team();
    const double per_set = static_cast<double>(team.rows) * work.steps * work.weights;
    is_on_ = split.parts() > 1 && split.parts() <= kMostParts && per_set >= kLeastMultiplyAdds;
    for (int part = 0; is_on_ && part < split.parts(); ++part) counters_[part].next = 0;
  }

  // Calls body(run) for the part's own runs, and then for those left by its neighbour. Only runs
  // that `can_move` change hands.
  template <class CanMove, class Body>
  void for_each_run(int part, CanMove can_move, Body body) {
    for (int turn = 0; turn < (is_on_ ? 2 : 1); ++turn) {
      const int owner = (part + turn) % split_.parts();
      Index index = 0, claimed = -1;
      split_.for_each_run(owner, [&](const Run& run) {
        bool is_mine = turn == 0;
        if (is_on_ && can_move(run)) {
          if (claimed < index)
            claimed = __atomic_fetch_add(&counters_[owner].next, 1, __ATOMIC_RELAXED);
          is_mine = claimed == index++;
        }
        if (is_mine) body(run);
      });
    }
  }

 private:
  static constexpr int kMostParts = 64;
  // Going through a neighbour's runs must cost little beside doing one.
  static constexpr double kLeastMultiplyAdds = 200e3;
  struct alignas(kCacheLineBytes) Counter {
    Index next;
  };

  const Split& split_;
  bool is_on_;
  Counter counters_[kMostParts];
};

// A Worker is built from (problem, split, arena), which must not touch the memory, and is called
// with each of its runs.
template <class Worker, class Problem>
void run_forward(const Problem& problem, const Context& context) {
  const Split split(problem.team, context.threads, work_of(problem), Direction::kForward);
  Arena measure;
  Worker(problem, split, measure);
  RunClaims claims(split, work_of(problem));
  with_scratch(split, context, measure.used(), [&](int part, Arena arena) {
    Worker worker(problem, split, arena);
    claims.for_each_run(
        part, [](const Run&) { return true; }, [&](const Run& run) { worker(run); });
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
  RunClaims claims(split, work_of(problem));
  // The sum over part of a set, and any in half precision, waits in its own thread's scratch.
  const auto can_move = [&](const Run& run) {
    return run.begin == run.set_begin && run.end == run.set_end && !is_half(problem.dtype);
  };
  gradients.merge(with_scratch(split, context, measure.used(), [&](int part, Arena arena) {
    Part share(gradients, arena);
    Worker worker(problem, split, arena);
    claims.for_each_run(part, can_move, [&](const Run& run) {
      share.begin_run(run);
      worker(run, share);
      share.end_run();
    });
  }));
}

}  // namespace marlx::cpu::MARLX_TARGET

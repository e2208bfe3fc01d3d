// show_split THREADS AGENTS SETS ROWS STEPS IN HIDDEN
// Prints how the CPU kernels would divide an MLP (STEPS 0) or an LSTM, a line per direction:
// the threads that share each product, the spare gradients, and the rows of each part.
#include <cstdio>
#include <cstdlib>

#include "cpu/work.h"

using namespace marlx;
using namespace marlx::cpu::MARLX_TARGET;

int main(int count, char** arguments) {
  if (count != 8) return 2;
  const auto number = [&](int i) { return Index{std::atoi(arguments[i])}; };
  const Threads threads{static_cast<int>(number(1))};
  Team team;
  team.agents = number(2), team.sets = number(3), team.rows = number(4);
  const Index steps = number(5), in = number(6), hidden = number(7);

  Stage stages[4];
  stages[0].kind = Stage::kInput, stages[0].width = in;
  for (int s = 1; s < 4; ++s) {
    stages[s].kind = Stage::kLinear, stages[s].width = s == 3 ? 4 : hidden;
    stages[s].source_count = 1, stages[s].sources[0] = s - 1;
  }
  NetworkProblem mlp;
  mlp.stages = stages, mlp.stage_count = 4, mlp.input_count = 1;
  RecurrentProblem lstm;
  lstm.steps = steps, lstm.in = in, lstm.hidden = hidden;

  for (const Direction direction : {Direction::kForward, Direction::kBackward}) {
    const Split split(team, threads, steps ? work_of(lstm) : work_of(mlp), direction);
    int spares = 0;
    for (int part = 0; direction == Direction::kBackward && part < split.parts(); ++part) {
      spares += split.starts_inside_set(part);
    }
    std::printf("%d %d", split.product_threads().count, spares);
    for (int part = 0; part < split.parts(); ++part) {
      long long rows = 0;
      split.for_each_run(part, [&](const Run& run) { rows += run.end - run.begin; });
      std::printf(" %lld", rows);
    }
    std::puts("");
  }
}

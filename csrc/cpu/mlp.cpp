// On the CPU, a chain of layers is a network like any other.
#include <new>

#include "cpu/kernels.h"
#include "math/activations.h"

namespace marlx::cpu::MARLX_TARGET {
namespace {

class Chain {
 public:
  explicit Chain(const MlpProblem& mlp) : input_{0, mlp.x, mlp.dx} {
    problem.dtype = mlp.dtype, problem.team = mlp.team;
    problem.stages = stages_, problem.saved = mlp.saved;
    add(Stage::kInput, mlp.layers[0].in);
    for (int l = 0; l < mlp.depth; ++l) {
      const Layer& layer = mlp.layers[l];
      add(Stage::kLinear, layer.out, layer.weight, layer.bias);
      if (layer.has_norm) {
        add(Stage::kNorm, layer.out, layer.norm_weight, layer.norm_bias).norm = {true,
                                                                                 layer.norm_eps};
      }
      if (layer.activation != 0) {
        add(Stage::kActivation, layer.out).activation = {layer.activation, layer.alpha,
                                                         math::keeps_output(layer.activation)};
      }
    }
    output_ = {problem.stage_count - 1, mlp.y, mlp.dy};
    problem.inputs = &input_, problem.outputs = &output_;
    problem.input_count = problem.output_count = 1;
    problem.connect();  // which saves what MlpProblem has room for
  }

  NetworkProblem problem;

 private:
  Stage& add(Stage::Kind kind, Index width, const Parameter& weight = Stage::kAbsent,
             const Parameter& bias = Stage::kAbsent) {
    const int s = problem.stage_count++;
    Stage& stage = *new (stages_ + s) Stage;
    stage.kind = kind, stage.width = width, stage.weight = &weight, stage.bias = &bias;
    if (s > 0) stage.source_count = 1, stage.sources[0] = s - 1;
    return stage;
  }

  // In a union, so that only those in use are ever written.
  union {
    Stage stages_[1 + 3 * MlpProblem::kMaxLayers];
  };
  Port input_, output_;
};

}  // namespace

void mlp_forward(const MlpProblem& problem, const Context& context) {
  network_forward(Chain(problem).problem, context);
}

void mlp_backward(const MlpProblem& problem, const Context& context) {
  network_backward(Chain(problem).problem, context);
}

}  // namespace marlx::cpu::MARLX_TARGET

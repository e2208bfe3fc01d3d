// The MLP's entry points; marlx/_ops/slots.py describes the slots.
#pragma once

#include "bindings/call.h"
#include "math/activations.h"

namespace marlx::bindings {

constexpr size_t kMlpDataSlots = 2, kLayerSlots = 4;

inline MlpProblem describe_mlp(Call& call, const Arguments& arguments) {
  const size_t depth = length(arguments.codes) / 2;
  require(depth >= 1 && depth <= MlpProblem::kMaxLayers &&
          call.slot_count() == kMlpDataSlots + kLayerSlots * depth);
  MlpProblem problem;
  problem.depth = static_cast<int>(depth);
  for (size_t l = 0; l < depth; ++l) {
    Layer& layer = problem.layers[l];
    const size_t slot = kMlpDataSlots + kLayerSlots * l;
    std::tie(layer.out, layer.in) = call.out_and_in(slot);
    layer.weight = call.parameter(slot, layer.out, layer.in);
    layer.bias = call.parameter(slot + 1, layer.out);
    layer.norm_weight = call.parameter(slot + 2, layer.out);
    layer.norm_bias = call.parameter(slot + 3, layer.out);
    layer.activation = item(arguments.codes, 2 * l).cast<int>();
    layer.has_norm = item(arguments.codes, 2 * l + 1).cast<int>() != 0;
    layer.alpha = item(arguments.constants, 2 * l).cast<double>();
    layer.norm_eps = item(arguments.constants, 2 * l + 1).cast<double>();
    require((l == 0 || layer.in == problem.layers[l - 1].out) && layer.activation >= 0 &&
            layer.activation < math::Activations::kCount &&
            (layer.has_norm || (!call.slot(slot + 2) && !call.slot(slot + 3))));
  }
  call.read_tables(problem.layers[0].in, problem.layers[depth - 1].out);
  problem.x = call.data(0, Axes::kRows, problem.layers[0].in);
  return problem;
}

// For PreparedCall.
struct Mlp {
  static constexpr size_t kDataSlots = kMlpDataSlots;

  Mlp(Call& call, const Arguments& arguments) : described(describe_mlp(call, arguments)) {}

  Index input_width() const { return described.layers[0].in; }
  py::object infer(Call& call) const {
    MlpProblem problem = described;
    const Index out = problem.layers[problem.depth - 1].out;
    call.read_tables(input_width(), out);
    problem.x = call.data(0, Axes::kRows, input_width());
    py::list results;
    problem.y = call.new_data(results, Axes::kRows, out);
    call.run(&Backend::mlp_forward, problem);
    return results[0];
  }

  const MlpProblem described;
};

inline py::list mlp_forward(const Arguments& arguments, bool save) {
  Call call(arguments, kMlpDataSlots, kMlpDataSlots, Axes::kRows);
  MlpProblem problem = describe_mlp(call, arguments);
  py::list results;
  problem.y = call.new_data(results, Axes::kRows, problem.layers[problem.depth - 1].out);
  if (save) problem.saved = call.new_saved(results, problem.saved_per_row());
  call.run(&Backend::mlp_forward, problem);
  return results;
}

inline py::list mlp_backward(const Arguments& arguments, py::handle saved, py::handle grads,
                             py::handle needs) {
  Call call(arguments, kMlpDataSlots, kMlpDataSlots, Axes::kRows);
  MlpProblem problem = describe_mlp(call, arguments);
  problem.saved = call.saved(saved, problem.saved_per_row());
  const Tensor dy = Tensor::given(item(grads, 0));
  require(bool(dy));
  problem.dy = call.gradient_in(dy, Axes::kRows, problem.layers[problem.depth - 1].out);

  py::list results;
  problem.dx = call.new_data_gradient(results, needs, Axes::kRows, problem.layers[0].in);
  results.append(py::none());
  for (Layer& layer : std::span(problem.layers, problem.depth)) {
    for (Parameter* parameter :
         {&layer.weight, &layer.bias, &layer.norm_weight, &layer.norm_bias}) {
      parameter->gradient = call.new_parameter_gradient(results, needs);
    }
  }
  call.run(&Backend::mlp_backward, problem);
  return results;
}

}  // namespace marlx::bindings

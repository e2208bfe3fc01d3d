// The recurrent entry points; marlx/_ops/slots.py describes the slots.
#pragma once

#include "bindings/call.h"
#include "math/cells.h"

namespace marlx::bindings {

class RecurrentCall {
 public:
  explicit RecurrentCall(const Arguments& arguments)
      : call_(arguments, kWeightIh, kWeightIh, Axes::kSteps) {
    problem_.cell = item(arguments.codes, 0).cast<int>();
    problem_.stored = item(arguments.codes, 1).cast<int>() != 0;
    require(call_.slot_count() == kSlots && problem_.cell >= 0 &&
            problem_.cell < math::Cells::kCount);
    problem_.steps = call_.steps;
    problem_.in = call_.out_and_in(kWeightIh).second;
    problem_.hidden = call_.out_and_in(kWeightHh).second;
    Index gates = 0;
    math::Cells::visit(problem_.cell, [&](auto cell) {
      gates = cell.kGates * problem_.hidden;
      states_ = cell.kStates;
      saved_per_row_ = problem_.hidden *
                       call_.backend().checkpoints.saved(problem_.steps, cell.kKept, cell.kStates);
    });
    problem_.weight_ih = call_.parameter(kWeightIh, gates, problem_.in);
    problem_.weight_hh = call_.parameter(kWeightHh, gates, problem_.hidden);
    problem_.bias_ih = call_.parameter(kBiasIh, gates);
    problem_.bias_hh = call_.parameter(kBiasHh, gates);
    call_.read_tables(problem_.in, problem_.hidden);
    problem_.x = call_.data(kX, Axes::kSteps, problem_.in);
    problem_.is_init = call_.flags(kIsInit, Axes::kSteps);
    problem_.state_factor = call_.data(kStateFactor, Axes::kSteps, 1);
    require(!call_.slot(kStateFactor) || call_.backend().network_forward);  // only the CPU has it
    for (int s = 0; s < RecurrentProblem::kMaxStates; ++s) {
      require(s < states_ || !call_.slot(kState + s));
      problem_.state[s] = call_.data(kState + s, state_axes(), problem_.hidden);
    }
  }

  py::list forward(bool save) {
    py::list results;
    problem_.y = call_.new_data(results, Axes::kSteps, problem_.hidden);
    for (int s = 0; s < states_; ++s) {
      problem_.state_out[s] = call_.new_data(results, state_axes(), problem_.hidden);
      if (call_.is_empty()) pass_through(results[1 + s], call_.slot(kState + s));
    }
    if (save) problem_.saved = call_.new_saved(results, saved_per_row_);
    call_.run(&Backend::recurrent_forward, problem_);
    return results;
  }

  py::list backward(py::handle saved, py::handle grads, py::handle needs) {
    problem_.saved = call_.saved(saved, saved_per_row_);
    const Tensor dy = Tensor::given(item(grads, 0));
    problem_.dy = call_.gradient_in(dy, Axes::kSteps, problem_.hidden);

    py::list results;
    problem_.dx = call_.new_data_gradient(results, needs, Axes::kSteps, problem_.in);
    while (results.size() < kState) results.append(py::none());
    Tensor d_state_out[RecurrentProblem::kMaxStates];
    for (int s = 0; s < RecurrentProblem::kMaxStates; ++s) {
      if (s < states_) d_state_out[s] = Tensor::given(item(grads, 1 + s));
      problem_.d_state_out[s] = call_.gradient_in(d_state_out[s], state_axes(), problem_.hidden);
      problem_.d_state[s] = call_.new_data_gradient(results, needs, state_axes(), problem_.hidden);
      if (call_.is_empty() && problem_.d_state[s].data)
        pass_through(results[kState + s], d_state_out[s]);
    }
    for (Parameter* parameter :
         {&problem_.weight_ih, &problem_.weight_hh, &problem_.bias_ih, &problem_.bias_hh}) {
      parameter->gradient = call_.new_parameter_gradient(results, needs);
    }
    call_.run(&Backend::recurrent_backward, problem_);
    return results;
  }

 private:
  enum Slot : size_t {
    kX,
    kActive,
    kIsInit,
    kStateFactor,
    kState,
    kWeightIh = kState + RecurrentProblem::kMaxStates,
    kWeightHh,
    kBiasIh,
    kBiasHh,
    kSlots
  };

  Axes state_axes() const { return problem_.stored ? Axes::kSteps : Axes::kRows; }

  // With no steps to take, the state comes out as it went in.
  static void pass_through(py::handle to, const Tensor& from) {
    from ? to.attr("copy_")(from.object()) : to.attr("zero_")();
  }

  Call call_;
  RecurrentProblem problem_;
  int states_ = 0;
  Index saved_per_row_ = 0;
};

inline py::list recurrent_forward(const Arguments& arguments, bool save) {
  return RecurrentCall(arguments).forward(save);
}

inline py::list recurrent_backward(const Arguments& arguments, py::handle saved, py::handle grads,
                                   py::handle needs) {
  return RecurrentCall(arguments).backward(saved, grads, needs);
}

}  // namespace marlx::bindings

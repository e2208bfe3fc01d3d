// One target's entry points; core/backend.h states their contract.
#pragma once

#include "core/backend.h"

namespace marlx::cpu::MARLX_TARGET {

void mlp_forward(const MlpProblem& problem, const Context& context);
void mlp_backward(const MlpProblem& problem, const Context& context);
void network_forward(const NetworkProblem& problem, const Context& context);
void network_backward(const NetworkProblem& problem, const Context& context);
void recurrent_forward(const RecurrentProblem& problem, const Context& context);
void recurrent_backward(const RecurrentProblem& problem, const Context& context);

}  // namespace marlx::cpu::MARLX_TARGET

"""Chooses how members run: layer by layer for the whole team, as a proved graph, or in the loop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from marlx import _ops, _torch
from marlx._modules import TORCH_FORWARDS, PlanCache, Sources, sources_of
from marlx._stacking._layers import LayerPlan, NamedLayers, common_chain
from marlx._stacking._loop import Inputs, run_loop
from marlx._stacking._members import Holder, Members
from marlx._stacking._structure import check_inputs
from marlx._stacking._warm_up import WarmUp

# With more members than this, a graph under vmap beats looping over the layers that do not fuse.
_MOST_MEMBERS_FOR_LOOPED_LAYERS = 8


class Runner:
    __slots__ = ("_chains", "_plans", "_warm_up", "members")
    _state_attributes = ("members",)  # for `capture` to watch

    def __init__(self, members: Members) -> None:
        self.members = members
        self._warm_up = WarmUp(members)
        # One for training, and one for evaluation.
        self._chains: PlanCache[NamedLayers | None] = PlanCache(2)
        self._plans: PlanCache[LayerPlan] = PlanCache()

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.members,)

    def plan(self, holder: Holder, agents: Sequence[int]) -> LayerPlan | None:
        """The plan for members that are alike, and made of torch's own layers."""
        members = self.members
        if members.are_exposed and not is_compiling():
            members.catch_up(holder)
        is_torchs = type(members.modules[0]) in TORCH_FORWARDS
        if not is_torchs or members.has_tensor_hooks or members.irregular:
            return None
        chain = self._chains.get(members, None, _common_chain, _sources_of_chain)
        if chain is None:
            return None
        if agents is not members.everyone:
            return _layer_plan((members, holder, chain, agents))
        return self._plans.get(
            (members, holder, chain, agents), chain, _layer_plan, _holders_tables
        )

    def run(self, holder: Holder, inputs: Inputs, plan: LayerPlan | None) -> Any:
        args, count = inputs.args, len(inputs.agents)
        check_inputs(args, inputs.in_dims, count)
        if plan is not None and not _is_one_tensor(inputs):
            plan = None
        prefers_graph = plan is None or (
            plan.needs_members
            and count > _MOST_MEMBERS_FOR_LOOPED_LAYERS
            and not torch.is_autocast_enabled(args[0].device.type)  # the two would round apart
        )
        if not prefers_graph or is_compiling():
            return self._run_without_graph(holder, inputs, plan)
        return _torch.uncompiled(Runner._run_eagerly)(self, holder, inputs, plan)

    def _run_eagerly(self, holder: Holder, inputs: Inputs, plan: LayerPlan | None) -> Any:
        found = self._warm_up.run(holder._stacked_tensors(), inputs)
        return self._run_without_graph(holder, inputs, plan) if found is None else found[0]

    def _run_without_graph(self, holder: Holder, inputs: Inputs, plan: LayerPlan | None) -> Any:
        if plan is None:
            return run_loop(self.members, holder, inputs)

        def loop(names: Sequence[str], x: Tensor, in_dim: int | None, out_dim: int) -> Any:
            part = Inputs((x,), {}, (in_dim,), out_dim, inputs.agents)
            return run_loop(self.members, holder, part, names)

        out_dim: Any = inputs.out_dim
        return plan.run(inputs.args[0], inputs.in_dims[0], out_dim, len(inputs.agents), loop)


def _is_one_tensor(inputs: Inputs) -> bool:
    """With features, as torch's layers take them."""
    if inputs.kwargs or len(inputs.args) != 1 or isinstance(inputs.out_dim, tuple):
        return False
    x = inputs.args[0]
    return isinstance(x, Tensor) and x.ndim > (0 if inputs.in_dims[0] is None else 1)


def _common_chain(members: Members) -> NamedLayers | None:
    return common_chain(members.modules)


def _sources_of_chain(members: Members) -> Sources | None:
    sources = sources_of(layer for module in members.modules for layer in module.modules())
    return sources and Sources([*sources.containers, members.modules], sources.objects)


def _layer_plan(owner: tuple[Members, Holder, NamedLayers, Sequence[int]]) -> LayerPlan:
    members, holder, chain, agents = owner
    tensors = holder._stacked_tensors()
    per_agent = members.per_agent(tensors, agents)
    return LayerPlan(chain, per_agent, are_own=per_agent is tensors)


def _holders_tables(owner: tuple[Members, Holder, NamedLayers, Sequence[int]]) -> Sources | None:
    members, holder, _, _ = owner
    # The views that spread a shared tensor over the members belong to one call's graph.
    if members.share_tensors():
        return None
    tables, tensors = holder._tensor_tables(), holder._stacked_tensors().values()
    if tables is None or not _ops.is_eager() or not all(tensor.is_leaf for tensor in tensors):
        return None
    return Sources([*tables, members.sets], [])

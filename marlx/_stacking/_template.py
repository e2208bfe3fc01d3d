"""Real members for a module that keeps one template network, and its stacked tensors elsewhere.

That is how torchrl stores teams and ensembles. Users reach the template and never the members, so
whatever they change in it is passed on before the next call.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from marlx import _ops, _torch
from marlx._modules import PlanCache, named_tensors
from marlx._stacking._loop import Inputs
from marlx._stacking._members import Members
from marlx._stacking._objects import copy_modules, is_same_value, own_attributes, parts_of, watch
from marlx._stacking._runner import Runner


class TemplateTeam:
    __slots__ = ("_changed_inside", "_kept", "_runner", "_seen", "_snapshot")

    _state_attributes = ("_runner",)  # for `capture` to watch
    _changed_inside: dict[tuple[str, str], Callable[[], bool]]

    @staticmethod
    def of(template: nn.Module, make_member: Callable[[], nn.Module], count: int) -> "TemplateTeam":
        """Also for a first call that comes under torch.compile, vmap or inference mode."""

        def build() -> TemplateTeam:
            with torch.inference_mode(False):
                return TemplateTeam(template, make_member(), count)

        return _torch.uncompiled(_torch.outside_transforms)(build)

    def __init__(self, template: nn.Module, member: nn.Module, count: int) -> None:
        """``member`` is an ordinary copy of ``template``, with parameters and buffers."""
        shared = {}
        for layer, copy in zip(template.modules(), member.modules(), strict=True):
            for name, value in _settings(layer, copy).items():
                # Nobody would notice a change in an array, say. All agents then use the
                # template's, as they do in torchrl.
                if any(
                    not isinstance(part, Tensor) for part in watch(value, parts_of([template]))[2]
                ):
                    vars(copy)[name] = shared[id(value)] = value
        members = [member, *(copy_modules([member], shared)[0] for _ in range(count - 1))]
        sets = dict.fromkeys(named_tensors(member), tuple(range(count)))
        self._runner = Runner(Members(members, sets))
        self._kept: dict[str, Tensor] = {}
        self._look_at(template)

    def __getstate__(self) -> Any:
        return self._runner, {name: t.detach() for name, t in self._kept.items()}, self._seen

    def __setstate__(self, state: Any) -> None:
        self._runner, self._kept, self._seen = state
        self._snapshot, self._changed_inside = None, {}

    def follow(self, template: nn.Module) -> bool:
        """Passes on the changes in ``template``. False if it has other layers than the members."""
        if is_dynamo_compiling():
            return self._seen_as_it_is(template) or _torch.uncompiled(TemplateTeam.follow)(
                self, template
            )
        inside = {key for key, is_unchanged in self._changed_inside.items() if not is_unchanged()}
        if self._snapshot is not None and self._snapshot.holds() and not inside:
            return True
        layers = dict(template.named_modules())
        if [(path, _class_of(layer)) for path, layer in layers.items()] != [
            s[:2] for s in self._seen
        ]:
            return False
        members = self._runner.members
        with members.lock:
            for path, _, settings, hooks in self._seen:
                now = _settings(layers[path], members.modules[0].get_submodule(path))
                settings = {k: v for k, v in settings.items() if (path, k) not in inside}
                for member in members.modules:
                    state = vars(member.get_submodule(path))
                    _pass_on(settings, now, state)
                    for name, before in hooks.items():
                        _pass_on(before, vars(layers[path])[name], state[name])
            self._look_at(template)
        return True

    def run(
        self,
        tensors: dict[str, Tensor],
        unstacked: bool,
        x: Tensor,
        in_dim: int | None,
        out_dim: int,
    ) -> Any:
        """With ``unstacked`` there is one member, whose ``tensors`` have no axis for it."""
        holder = _Borrowed(tensors, self._kept, unstacked)
        inputs = Inputs((x,), {}, (in_dim,), out_dim, self._runner.members.everyone)
        return self._runner.run(holder, inputs, self._runner.plan(holder, inputs.agents))

    @property
    def members(self) -> list[nn.Module]:
        return self._runner.members.modules

    def _look_at(self, template: nn.Module) -> None:
        self._seen, self._changed_inside = [], {}
        tables: list[dict[Any, Any]] = []
        parts = parts_of([template])
        for path, layer in template.named_modules():
            hooks = {name: vars(layer)[name] for name in _torch.HOOK_TABLES}
            tables += (vars(layer), layer._modules, *hooks.values())
            settings = _settings(layer, self.members[0].get_submodule(path))
            self._seen.append(
                (path, _class_of(layer), settings, {k: dict(v) for k, v in hooks.items()})
            )
            for name, value in settings.items():
                containers, objects, others = watch(value, parts)
                tensors = [part for part in others if isinstance(part, Tensor)]
                if containers or tensors:
                    self._changed_inside[path, name] = _watcher(containers, objects, tensors)
        self._snapshot = _ops.Snapshot(tables, list(template.modules()), [])

    def _seen_as_it_is(self, template: nn.Module) -> bool:
        """The comparison in plain Python, from which torch.compile makes its guards."""
        layers = dict(template.named_modules())
        if len(layers) != len(self._seen):
            return False
        for path, kind, settings, hooks in self._seen:
            layer = layers.get(path)
            if layer is None or _class_of(layer) is not kind:
                return False
            for name, value in settings.items():
                if isinstance(value, bool | int | float | str) and getattr(layer, name) != value:
                    return False
            if any(
                len(getattr(layer, name)) != len(hooks[name]) for name in _torch.CALL_HOOK_TABLES
            ):
                return False
        return True


class _Borrowed:
    """The holder of one call. The tensors stay the same objects, since their owner lists them."""

    def __init__(
        self, tensors: dict[str, Tensor], kept: dict[str, Tensor], unstacked: bool
    ) -> None:
        self._tensors, self._kept, self._unstacked = tensors, kept, unstacked

    def _stacked_tensors(self) -> dict[str, Tensor]:
        tensors = self._tensors
        if self._unstacked:
            tensors = {name: tensor.unsqueeze(0) for name, tensor in tensors.items()}
        kept = {
            name: tensor
            for name, tensor in self._kept.items()
            if name not in tensors or (_ops.is_eager() and tensor.is_set_to(tensors[name]))
        }
        return {**tensors, **kept} if kept else tensors

    def _tensor_tables(self) -> None:
        return None

    def _store_tensors(self, changes: Mapping[str, Tensor | None]) -> None:
        for name, stacked in changes.items():
            own = self._tensors.get(name)
            self._kept.pop(name, None)
            if stacked is None or stacked is own:
                continue
            if own is not None and not _ops.is_eager():
                self._rebind_buffers({name: stacked})
            elif own is not None:
                own.data = stacked.detach()[0] if self._unstacked else stacked.detach()
            # The owner has no place for a new buffer, nor for the graph behind one.
            if own is None or stacked.grad_fn is not None:
                self._kept[name] = stacked

    def _rebind_buffers(self, changes: Mapping[str, Tensor]) -> None:
        for name, stacked in changes.items():
            with torch.no_grad():
                self._tensors[name].copy_(stacked[0] if self._unstacked else stacked)


def _class_of(layer: nn.Module) -> type:
    return getattr(type(layer), "ordinary_class", type(layer))


def _settings(layer: nn.Module, in_member: nn.Module) -> dict[str, Any]:
    """Its Python attributes, but for the tensors that stand in for its weights."""
    weights = {*in_member._parameters, *in_member._buffers}
    settings = {
        name: value
        for name, value in own_attributes(layer).items()
        if name not in weights
        and not (name.startswith(("_marlx", "_flat_weight")) or isinstance(value, PlanCache))
    }
    return settings | {name: vars(layer)[name] for name in ("training", "_is_full_backward_hook")}


def _pass_on(before: Mapping[Any, Any], now: Mapping[Any, Any], member: dict[Any, Any]) -> None:
    for key in before.keys() - now.keys():
        member.pop(key, None)
    for key, value in now.items():
        if key not in before or not is_same_value(before[key], value):
            member[key] = value


def _watcher(
    containers: list[Any], objects: list[Any], tensors: list[Tensor]
) -> Callable[[], bool]:
    snapshot, versions = (
        _ops.Snapshot(containers, objects, tensors),
        list(map(_torch.version, tensors)),
    )
    return lambda: snapshot.holds() and versions == list(map(_torch.version, tensors))

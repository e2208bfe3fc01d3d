"""The real modules behind stacked tensors, whose own tensors are views of those.

A holder, such as a stack, owns the stacked tensors. The members are lent views of them, and
``collect`` finds what the members have replaced since, for the holder to store.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from threading import RLock
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from marlx import _ops
from marlx._modules import named_tensors
from marlx._stacking._checks import check_alike
from marlx._stacking._objects import copy_modules, own_attributes, substitute, walk
from marlx._stacking._views import Loan, Sets, can_be_stacked, distinct, replace_data


class Holder(Protocol):
    def _stacked_tensors(self) -> dict[str, Tensor]:
        """As of now, by their names in a member."""

    def _tensor_tables(self) -> list[dict[str, Any]] | None:
        """The dicts that ``_stacked_tensors`` reads, if it is worth watching them."""

    def _store_tensors(self, changes: Mapping[str, Tensor | None]) -> None:
        """Takes new stacked tensors, and any change in the members' layers."""

    def _rebind_buffers(self, changes: Mapping[str, Tensor]) -> None:
        """As much of ``_store_tensors`` as torch.compile can follow."""


class Members:
    """With slots, so that a walk through a member that is itself a stack ends here."""

    __slots__ = (
        *("_aliases", "_home", "_is_running", "_layout", "_loans", "_tensors", "are_exposed"),
        *("everyone", "has_tensor_hooks", "holder", "irregular", "lock", "modules", "sets"),
    )
    _state_attributes = ("modules",)  # for `capture` to watch

    def __init__(self, modules: list[nn.Module], sets: dict[str, Sets]) -> None:
        self.modules, self.sets = modules, sets
        self.everyone = tuple(range(len(modules)))
        self.lock = RLock()
        self.holder: Callable[[], Any] = lambda: None  # a weak reference, for a stack's mirrors
        # Whether code outside a call may hold a member, and so may change it at any time.
        self.are_exposed = False
        self.has_tensor_hooks = False
        # Buffers that only some members have, or in different shapes. Those members keep them.
        self.irregular: list[str] = []
        self._loans: dict[str, Loan] = {}
        self._home: dict[str, Loan] = {}  # of the holder's own tensors, which the members keep
        self._is_running = False
        self._aliases: list[tuple[dict[str, Any], str]] | None = None
        self._layout: Any = None  # a snapshot of the members' layers and parameters
        self._tensors: Any = None  # and one of their buffers, views and the views' hooks

    def __reduce__(self) -> tuple[Any, ...]:
        return Members, (self.copies(self.modules), self.sets)

    def copies(self, modules: list[nn.Module]) -> list[nn.Module]:
        """Without the views: a pickle of each would hold all members' values again."""
        with self.lock:
            return copy_modules(modules, {id(view): _placeholder(view) for view in self._views()})

    def per_agent(self, tensors: dict[str, Tensor], agents: Sequence[int]) -> dict[str, Tensor]:
        """``tensors`` with an entry for each agent, also where some of them share one."""
        if agents is self.everyone and not self.share_tensors():
            return tensors
        spread = {}
        for name, tensor in tensors.items():
            entries = [self.sets[name][member] for member in agents]
            if tensor.shape[0] == 1:
                spread[name] = tensor.expand(len(entries), *tensor.shape[1:])
            else:
                spread[name] = tensor if entries == list(range(len(tensor))) else tensor[entries]
        return spread

    def share_tensors(self) -> bool:
        last = len(self.modules) - 1
        return any(sets[-1] != last for sets in self.sets.values())

    def own_names(self, agents: Sequence[int]) -> set[str]:
        """Of the tensors that no two agents share."""
        expected = list(range(len(agents)))
        return {name for name, sets in self.sets.items() if [sets[k] for k in agents] == expected}

    def settle(self, holder: Holder) -> None:
        """Brings both sides up to date, and takes what the holder has now for its own tensors."""
        with self.lock:
            if not self._is_running:
                self.collect(holder)
                tensors = holder._stacked_tensors()
                self._lend(tensors, new_home=tensors)

    def catch_up(self, holder: Holder) -> None:
        """``collect``, where that is needed and does not have to wait for another thread's call."""
        if self.are_exposed and self.lock.acquire(blocking=False):
            try:
                if not self._is_running:
                    self.collect(holder)
            finally:
                self.lock.release()

    @contextmanager
    def lent(self, holder: Holder, as_leaves: bool = False) -> Iterator[None]:
        """Lets the members run. With ``as_leaves`` they hold ordinary tensors, for ``apply``."""
        with self.lock:
            self.collect(holder)
            self._lend(holder._stacked_tensors(), as_leaves=as_leaves)
            leaves = dict(self._loans) if as_leaves else {}
            was_running, self._is_running = self._is_running, True
            try:
                yield
            finally:
                self._is_running = was_running
                for name, loan in leaves.items():
                    loan.hand_back(self._home[name])
                try:
                    self.collect(holder)
                finally:
                    if not was_running:
                        self._bring_home()

    def pass_on_writes(self) -> None:
        for loan in list(self._home.values()):
            loan.pass_on_writes()

    def untie(self, holder: Holder) -> None:
        """Gives each member its own copy of all that it shares with others."""
        with self.lock:
            self.settle(holder)
            for name, loan in self._loans.items():
                if len(loan.stacked) < len(self.modules):  # else done already, under a tied name
                    replace_data(loan.stacked, loan.stacked.data[list(self.sets[name])])
                    loan.views = [loan.views[entry] for entry in self.sets[name]]  # for their hooks
            self.modules[:] = [self.copies([module])[0] for module in self.modules]
            self.sets.update(dict.fromkeys(self.sets, self.everyone))
            self._aliases = None
            self._lend(holder._stacked_tensors())
            self._install(dict(self._loans))  # also those that go on, since the modules are new

    def collect(self, holder: Holder) -> None:
        """Gives the holder what the members have rebound, added or removed."""
        if self._layout is None or (self._layout.holds() and self._tensors.holds()):
            return
        if not self._layout.holds() or not all(loan.is_intact() for loan in self._loans.values()):
            check_alike(self.modules, "members", buffers=False)
            self._aliases = None
        found = [named_tensors(module) for module in self.modules]
        changes: dict[str, Tensor | None] = {}
        new_home = set()
        stacks: dict[tuple[int, ...], Tensor] = {}  # by the ids of its entries, for tied tensors
        self.irregular = []
        for name in dict.fromkeys([*self._loans, *(name for own in found for name in own)]):
            tensors: list[Any] = [own.get(name) for own in found]
            loan = self._loans.get(name)
            if loan is not None and loan.is_held_as(tensors, self.sets[name]):
                continue
            if self._loans.pop(name, None) is self._home.get(name):
                new_home.add(name)
            if can_be_stacked(tensors):
                self.sets[name], entries = distinct(tensors)
                key = tuple(map(id, entries))
                if key not in stacks:
                    stacks[key] = self._restack(name, entries, loan, stacks.values())
                changes[name] = stacks[key]
            else:
                changes[name] = None
                self.sets.pop(name, None), self._home.pop(name, None)
                self.irregular += [name] if any(t is not None for t in tensors) else []
        holder._store_tensors(changes)
        self._lend(holder._stacked_tensors(), new_home)
        self._take_snapshots()

    def _restack(self, name: str, entries: list[Tensor], loan: Loan | None, taken: Any) -> Tensor:
        """In new memory, since backward may still need the old values."""
        if not self._is_parameter(name):
            return torch.stack(entries)
        is_free = loan is not None and not any(loan.stacked is other for other in taken)
        if loan is not None and is_free and type(loan.stacked) is nn.Parameter:
            return loan.refill(entries)  # the same object, which an optimizer may hold
        with torch.inference_mode(False):
            values = torch.stack([entry.detach() for entry in entries])
        return nn.Parameter(values, entries[0].requires_grad)

    def _is_parameter(self, name: str) -> bool:
        layer, key = place_of(self.modules[0], name)
        return key in layer._parameters

    def _views(self) -> list[Tensor]:
        return [view for loan in self._loans.values() for view in loan.views]

    def _lend(
        self, tensors: Mapping[str, Tensor], new_home: Container[str] = (), as_leaves: bool = False
    ) -> None:
        changed: dict[str, Loan | None] = dict.fromkeys(self._loans.keys() - tensors)
        made: dict[int, Loan] = {}  # by id, so that tied tensors stay tied
        for name, stacked in tensors.items():
            loan = home = self._home.get(name)
            if as_leaves or loan is None or not loan.serves(stacked):
                is_new = id(stacked) not in made
                loan = made[id(stacked)] = made.get(id(stacked)) or self._new_loan(
                    name, stacked, as_leaves
                )
                if loan.can_last and (home is None or home.stacked is stacked or name in new_home):
                    if home is not None and is_new:
                        loan.take_hooks_from(home.views)
                    self._home[name] = loan
            loan.pass_on_writes()
            if loan is not self._loans.get(name):
                changed[name] = loan
        if changed or self._layout is None:
            self._install(changed)

    def _new_loan(self, name: str, stacked: Tensor, as_leaves: bool) -> Loan:
        entries = max(self.sets.setdefault(name, self.everyone)) + 1
        if stacked.shape[:1] != (entries,):
            raise ValueError(
                f"{name}: expected {entries} entries on axis 0, got shape {list(stacked.shape)}"
            )
        return Loan(stacked, self._is_parameter(name), as_leaves)

    def _bring_home(self) -> None:
        """Ends the loans of tensors that were swapped in, so that nothing keeps them alive."""
        away = {
            name: home
            for name, home in self._home.items()
            if self._loans.get(name, home) is not home and len(home.views) > max(self.sets[name])
        }
        if away:
            self._install(away)

    def _install(self, loans: Mapping[str, Loan | None]) -> None:
        if self._aliases is None:
            self._aliases = self._find_aliases()
        replaced: dict[int, Any] = {}
        old = []  # alive until the end, so that their ids stay theirs
        for name, loan in loans.items():
            for module, entry in zip(self.modules, self.sets[name], strict=True):
                table, key = table_of(module, name)
                view = None if loan is None else loan.views[entry]
                if table.get(key) is not None and table[key] is not view:
                    old.append(table[key])
                    replaced[id(table[key])] = view
                table[key] = view
            if loan is None:
                del self._loans[name], self.sets[name]
                self._home.pop(name, None)
            else:
                self._loans[name] = loan
        seen = set(map(id, self._layers())) if self._aliases else set()
        for state, key in self._aliases:
            if key in state:
                state[key] = substitute(state[key], replaced, seen)
        self._take_snapshots()

    def _layers(self) -> list[nn.Module]:
        return [*{id(layer): layer for m in self.modules for layer in m.modules()}.values()]

    def _find_aliases(self) -> list[tuple[dict[str, Any], str]]:
        """Attributes that hold a parameter or buffer again, as an RNN's list of weights does."""
        layers = self._layers()
        tensors = {id(t) for module in self.modules for t in named_tensors(module).values()}
        known = set(map(id, layers))
        return [
            (vars(layer), key)
            for layer in layers
            for key, value in own_attributes(layer).items()
            if any(id(held) in tensors for held in walk(value, lambda v: id(v) not in known))
        ]

    def _take_snapshots(self) -> None:
        layers = self._layers()
        hooks = [table for loan in self._home.values() for table in loan.hook_tables()]
        self.has_tensor_hooks = any(hooks)
        tables = [table for layer in layers for table in (layer._parameters, layer._modules)]
        self._layout = _ops.Snapshot(tables, [], [])
        self._tensors = _ops.Snapshot([*(m._buffers for m in layers), *hooks], [], self._views())


def place_of(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The layer that holds a tensor, and its key there, which has dots in a TensorDictParams."""
    while (child := module._modules.get(name.partition(".")[0])) is not None:
        module, name = child, name.partition(".")[2]
    return module, name


def table_of(module: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """The dict that holds a parameter or buffer, and its key there."""
    layer, key = place_of(module, name)
    return layer._parameters if key in layer._parameters else layer._buffers, key


def _placeholder(view: Tensor) -> Tensor:
    """Of the same kind and shape, without memory."""
    empty = torch.empty(view.shape, dtype=view.dtype, device="meta")
    return nn.Parameter(empty, view.requires_grad) if isinstance(view, nn.Parameter) else empty

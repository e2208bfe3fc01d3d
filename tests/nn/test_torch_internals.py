"""What marlx.nn assumes of torch's private parts. A change in them would often go unnoticed
elsewhere, since a stack that fails under vmap falls back to a loop."""

import inspect
import re

import pytest
import torch
from torch import nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.nn.modules import module as torch_module
from torch.testing import assert_close

from marlx import _ops
from marlx.nn import _deferred, _hooks
from marlx.nn._one_network import is_mapped, one_network
from marlx.nn._vmap import map_agents

HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


def test_a_call_skips_to_forward_on_the_hook_tables_that_we_know():
    shortcut = inspect.getsource(nn.Module._call_impl).partition("return forward_call")[0]
    tables = {"_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"}
    assert set(re.findall(r"\b_\w+_hooks", shortcut)) == tables | {f"_global{t}" for t in tables}


@pytest.mark.parametrize("kind", HOOKS)
def test_every_kind_of_hook_is_seen(kind, monkeypatch):
    # torch never forgets which kind of global backward hook was used.
    monkeypatch.setattr(torch_module, "_global_is_full_backward_hook", None)
    layer = nn.Tanh()
    with getattr(layer, f"register_{kind}")(print):
        assert _hooks.has_hooks(layer) and not _hooks.has_global_hooks()
        assert _hooks.has_backward_hooks([layer]) == ("backward" in kind)
    with getattr(torch_module, f"register_module_{kind}")(print):
        assert _hooks.has_global_hooks() and not _hooks.has_hooks(layer)
        assert _hooks.has_backward_hooks([]) == ("backward" in kind)
    assert not (_hooks.has_global_hooks() or _hooks.has_hooks(layer))


def test_only_the_innermost_vmap_counts_as_mapping():
    def inner(a, b):
        assert [is_mapped(t) for t in (a, b, a + b, torch.ones(2))] == [False, True, True, False]
        return a + b

    torch.vmap(lambda a: torch.vmap(lambda b: inner(a, b))(torch.ones(2)))(torch.ones(3))
    assert not is_mapped(torch.ones(2))


def test_stepping_out_of_vmap_makes_a_direct_call():
    x, weight = torch.randn(5, 3, 4), torch.randn(2, 3, 4)
    with _ops.observe() as calls:
        y = torch.vmap(lambda x, w: one_network(x, [_ops.Layer(w)]), 1, 1)(x, weight)
    assert_close(y, torch.einsum("bai,oai->bao", x, weight))
    assert [call.reason for call in calls] == ["direct call"]


@pytest.mark.parametrize(("randomness", "draws"), [("different", 3), ("same", 1)])
def test_map_agents_is_vmap(randomness, draws):
    def function(tensors):
        assert _deferred.can_defer()
        return tensors[0] * 2, {"noise": torch.rand(())}

    x = torch.randn(5, 3, 4)
    y, named = map_agents(function, [x], [1], 3, -1, randomness)
    assert_close(y, 2 * x.movedim(1, -1))
    assert named["noise"].shape == (3,) and len(named["noise"].unique()) == draws


def test_a_write_under_vmap_is_counted():
    def overwrite(x):
        counted, version = _deferred._version(x)
        x.zero_()
        assert counted._version > version
        return x

    torch.vmap(torch.vmap(overwrite))(torch.ones(2, 3, 4))


@pytest.mark.parametrize("mode", [lambda: torch.autocast("cpu"), torch.inference_mode])
def test_results_do_not_wait_in_modes_that_could_end_before_them(mode):
    def function(tensors):
        with mode():
            assert not _deferred.can_defer()
        return tensors[0], {}

    map_agents(function, [torch.ones(3)], [0], 3, 0, "error")


def test_lazy_layers_can_draw_outside_the_callers_vmap():
    def draw(x):
        with temporarily_clear_interpreter_stack():
            drawn = torch.rand(())
        return x + drawn

    assert len(torch.vmap(draw, randomness="error")(torch.ones(3)).unique()) == 1

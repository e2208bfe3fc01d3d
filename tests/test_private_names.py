"""Without any one of torch's private names, marlx warns once and still gives right results."""

import os
import subprocess
import sys

import pytest

# Importing torch takes seconds, so it is done once, and each name is then tried in a fork.
SCRIPT = """
import os, pkgutil, sys, traceback, warnings
import tensordict, torch, torch._dynamo, torch._inductor.codegen.custom_extern_kernel_codegen
from torch import nn
from torch.testing import assert_close

torch.compile(torch.sin, backend="eager")(torch.ones(1))  # Dynamo's own imports


class Member(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 5), nn.Linear(5, 2)

    def forward(self, x):
        return self.last(self.first(x).softmax(-1))


def check_results():
    import marlx
    from marlx._stacking import _warm_up

    _warm_up._WORK_BEFORE_TRACING = 0
    x = torch.randn(6, 2, 3, 4, requires_grad=True)
    teams = marlx.nn.MLP(3, 4, 2, [5]), marlx.stack([Member() for _ in range(3)])
    for team in teams:
        expected = torch.stack([team.agent(i)(x[..., i, :]) for i in range(3)], -2)
        (slope,) = torch.autograd.grad(expected.square().sum(), x)
        for y in (team(x), torch.vmap(team)(x)):
            assert_close((y, *torch.autograd.grad(y.square().sum(), x)), (expected, slope))
        with torch.no_grad():
            assert_close([team(x) for _ in range(4)], [expected] * 4)
    double = marlx.capture(lambda x: 2 * teams[0](x))
    assert_close([double(x.detach()) for _ in range(3)], [2 * teams[0](x)] * 3)
    gru = marlx.nn.GRU(3, 4, 5)
    assert_close(gru(x)[0][:, :, 1], gru.agent(1)(x[:, :, 1])[0])
    try:
        network = Member()
        compiled = torch.compile(network, backend="marlx", options={"remainder": "eager"})
        assert_close(compiled(x), network(x))
    except torch._dynamo.exc.BackendCompilerFailed as error:
        assert "cannot read the graphs" in str(error), error


def without(path):
    resolve = pkgutil.resolve_name

    def hiding(name):  # torch itself still needs the name
        return resolve(name + "_is_gone" if name == path else name)

    pkgutil.resolve_name = hiding
    with warnings.catch_warnings(record=True, action="always") as caught:
        check_results()
    messages = [str(w.message) for w in caught if "A newer marlx" in str(w.message)]
    assert len(messages) == 1 and path.replace(":", ".") in messages[0], messages


failures = 0
for path in sys.argv[1:]:
    if os.fork() == 0:
        try:
            without(path)
        except BaseException:
            print(path, traceback.format_exc(), flush=True)
            os._exit(1)
        os._exit(0)
    failures += os.wait()[1] != 0
sys.exit(failures)
"""


def test_every_name_exists_in_this_torch():
    from marlx import _torch

    groups = (_torch.context, _torch.vmap, _torch.allocator, _torch.graphs(), _torch.dynamo())
    assert all(groups) and _torch.recording()
    assert not (_torch.has_global_hooks() or _torch.may_be_checkpointed())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_each_name_may_be_missing(tmp_path):
    from marlx import _torch

    _torch.graphs(), _torch.dynamo(), _torch.recording()
    command = [sys.executable, "-c", SCRIPT, *dict.fromkeys(_torch.PRIVATE_NAMES)]
    env = os.environ | {"OMP_NUM_THREADS": "1"}  # OpenMP's threads do not survive a fork
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]

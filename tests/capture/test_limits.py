"""What cannot be replayed still runs right, and a failed call leaves a whole step."""

import logging
import math
import random
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import marlx
from marlx._capture import _program, _speeding
from tests.capture.scenarios import Regression, compare


def unreplayable():
    """Each has a comment with its name on the line that the warning must name."""
    log, state, numbers = [], {"calls": 0}, iter(range(1000))
    generator, python_generator = np.random.default_rng(0), random.Random(0)
    logger = logging.getLogger("tests.capture")
    seeded = torch.Generator()
    np.random.seed(0)

    def branch(x):
        return x + 1 if x.sum() > 0 else x - 1  # branch

    def append(x):
        log.append(x.sum().item())  # append
        assert type(log[-1]) is float
        return x * len(log)

    def count(x):
        state["calls"] += 1  # count
        return x * state["calls"]

    return {
        "branch": branch,
        "append": append,
        "count": count,
        "iterator": lambda x: x * next(numbers),  # iterator
        "print": lambda x: print(end="") or x,  # print
        "logging": lambda x: logger.warning("") or x,  # logging
        "clock": lambda x: x * (time.time() > 0),  # clock
        "numpy": lambda x: x * float(x.numpy().sum()),  # numpy
        "tolist": lambda x: x * x.tolist()[0],  # tolist
        "list of tensors": lambda x: torch.tensor([x[0], x[1]]),  # list of tensors
        "math": lambda x: x * math.exp(x.sum().item()),  # math
        "mask": lambda x: x[x > 0].sum(),  # mask
        "numpy's generator": lambda x: x * generator.random(),  # numpy's generator
        "numpy's random": lambda x: x * np.random.rand(),  # numpy's random
        "Python's random": lambda x: x * python_generator.random(),  # Python's random
        "seeding": lambda x: x + seeded.manual_seed(1).initial_seed(),  # seeding
    }


@pytest.mark.parametrize("name", unreplayable())
def test_one_warning_names_the_line(compilations, name):
    def scenario(wrap):
        function = wrap(unreplayable()[name])
        return [function(torch.randn(9)) for _ in range(150)]

    _, message = compare(scenario, warns="runs without replay")
    line = int(re.search(r"test_limits.py:(\d+)", message)[1])
    assert f"# {name}" in Path(__file__).read_text().splitlines()[line - 1], message


def test_a_rare_branch_is_checked_before_anything_is_written(either_way):
    def scenario(wrap):
        task = Regression()

        @wrap
        def update(x):
            loss = task.update(x + torch.rand(1))
            if loss > 50:  # after a step, which a replay must not have kept
                task.update(x / 100)
            return loss

        return [update(task.batch() * (1 if i % 15 else 100)) for i in range(1, 70)], task.tensors()

    assert compare(scenario, rtol=1e-4, atol=1e-5).replays >= 58


@pytest.mark.parametrize("good_calls", [0, 1, 2, 3, 4, 8])
def test_an_error_after_the_step_undoes_it(compilations, good_calls):
    task = Regression()

    @marlx.capture
    def update(x, index):
        task.update(x)
        return x[index]

    for _ in range(good_calls):
        update(task.batch(), torch.tensor([0]))
    before = task.tensors()
    with pytest.raises(IndexError, match="out of bounds"):
        update(task.batch(), torch.tensor([99]))
    assert_close(task.tensors(), before, rtol=0, atol=0)


def test_an_error_undoes_the_step_also_without_replay(compilations):
    task, log = Regression(), []

    @marlx.capture
    def update(x):
        log.append(task.update(x))
        if len(log) == 9:
            raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="changes log"):
        for _ in range(8):
            update(task.batch())
    before = task.tensors()
    with pytest.raises(KeyboardInterrupt):
        update(task.batch())
    assert_close(task.tensors(), before, rtol=0, atol=0)


@pytest.mark.parametrize("bad", [-1, 3])
def test_a_compiled_index_out_of_range_raises_torchs_error(bad):
    pick = marlx.capture(lambda x, index: x.exp().gather(1, index))
    x, index = torch.randn(100_000, 3), torch.zeros(100_000, 1, dtype=torch.int64)
    for _ in range(6):
        assert_close(pick(x, index), x[:, :1].exp())
    index[-1] = bad
    with pytest.raises((RuntimeError, IndexError), match="out of bounds for dimension"):
        pick(x, index)


@pytest.fixture
def ctrl_c_raises():
    """A shell's background job ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c_raises")
@pytest.mark.parametrize("phase", ["_compute", "_write"])
def test_ctrl_c_in_a_replay_leaves_a_whole_step(compilations, phase):
    def scenario(wrap):
        task = Regression()
        update = wrap(task.update)
        for _ in range(8):
            update(task.batch())
        x = task.batch()
        if update == task.update:
            return (update(x) if phase == "_write" else None, task.tensors())[1]
        step = getattr(update._programs[0][1], phase)
        run = step.run
        step.run = lambda *inputs: (signal.raise_signal(signal.SIGINT), run(*inputs))[1]
        with pytest.raises(KeyboardInterrupt):
            update(x)
        return task.tensors()

    compare(scenario)


def test_without_a_compiler_it_warns_once(tmp_path, monkeypatch):
    monkeypatch.setitem(_speeding._OPTIONS, "cpp.cxx", (str(tmp_path / "no-compiler"),))

    def scenario(wrap):
        task = Regression()
        update = wrap(task.update)
        return [update(task.batch()) for _ in range(9)], task.tensors()

    compare(scenario, warns="compiler")


def test_the_copies_around_a_cuda_graph(compilations, monkeypatch):
    """With a stand-in for the graph, which computes again into the same outputs."""

    def record(module, inputs):
        outputs = module.forward(*[_program.geometry_of(x).empty().zero_() for x in inputs])

        def replay():
            for old, new in zip(outputs, module.forward(*inputs), strict=True):
                old.copy_(new)

        return outputs, replay

    monkeypatch.setattr(_speeding, "_record_on_gpu", record)
    monkeypatch.setattr(_program, "_fits_a_cuda_graph", lambda *_: True)

    def scenario(wrap):
        task = Regression()
        update = wrap(lambda x, bias: task.update(x.mul_(2) + bias))
        batches = [task.batch() for _ in range(10)]
        return [update(x, torch.randn(4).expand(3, 4)) for x in batches], batches, task.tensors()

    assert compare(scenario).replays >= 6 and not compilations


def test_results_are_detached_and_stay_as_they_were(compilations):
    task = Regression()
    update = marlx.capture(task.update)
    results = [update(task.batch()) for _ in range(8)]
    assert not any(y.requires_grad for y in results) and len(set(map(float, results))) == 8


def test_it_needs_a_function():
    with pytest.raises(TypeError, match="function: expected a callable, got int"):
        marlx.capture(3)

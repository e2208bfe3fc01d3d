"""A scenario is a function of `wrap`. It runs twice: with the identity, and with marlx.capture."""

import warnings

import torch
from torch import nn
from torch.testing import assert_close

import marlx


def compare(scenario, warns=None, **tolerances):
    """Checks that both runs return the same and leave torch's generator alike.

    Returns the captured function, and the text of its one warning if that should contain `warns`.
    """
    captured = []

    def wrap(function):
        captured.append(marlx.capture(function))
        return captured[-1]

    torch.manual_seed(0)
    expected = scenario(lambda function: function), torch.rand(3)
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = scenario(wrap), torch.rand(3)
    messages = [str(w.message) for w in caught if "marlx.capture" in str(w.message)]
    assert len(messages) == (warns is not None) and all(warns in m for m in messages), messages
    assert_close(found, expected, **tolerances)
    return (captured[0], messages[0]) if warns else captured[0]


class Regression:
    """A small team, its optimizer and an update."""

    def __init__(self, optimizer=torch.optim.Adam, net=None, device="cpu", **options):
        self.net = (net or marlx.nn.MLP(3, 4, 2, [8])).to(device)
        self.optimizer = optimizer(self.net.parameters(), **{"lr": 0.01} | options)
        self.device = device

    def loss(self, x):
        return (self.net(x) - x[..., :2]).square().mean()

    def update(self, x):
        loss = self.loss(x)
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.net.parameters(), 0.5)
        self.optimizer.step()
        return loss

    def batch(self, rows=6):
        return torch.randn(rows, 3, 4, device=self.device)

    def tensors(self):
        """Copies of the weights, the buffers and the optimizer's state."""
        states = [t for state in self.optimizer.state.values() for t in state.values()]
        return [t.detach().clone() for t in (*self.net.state_dict().values(), *states)]

"""A VMAS scenario as one torchrl environment, with equal shapes for all agents.

torchrl's own wrapper gives each group its own shapes, and builds a tensordict for every agent.
"""

import contextlib
import inspect
import io
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nn.functional import pad
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from marlx.train.errors import UsageError
from marlx.train.keys import ACTION
from marlx.train.random_streams import VmasStream
from marlx.train.team_specs import flags, padded_action_spec
from marlx.train.vmas_reset import SEPARABLE_SCENARIOS, reset_together

# VMAS imports gym, which prints a notice about its own retirement.
with contextlib.redirect_stderr(io.StringIO()):
    import vmas

SCENARIOS = sorted({*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios})
_FEW_RESETS = 3  # are quicker one by one


class Scenarios(EnvBase):
    """`n_envs` copies of a scenario, which are truncated after `max_steps`.

    Observations are flattened and padded with zeros. Actions that an agent lacks are masked if
    discrete, and dropped if continuous. Each has a random stream of its own: in plain VMAS, seeding
    or stepping one environment changes the draws of all others.
    """

    def __init__(
        self, scenario: Any, n_envs: int, max_steps: int, device: str, **options: Any
    ) -> None:
        # Some scenarios may start where they end, as buzz_wire does in touch with the wire.
        super().__init__(
            batch_size=torch.Size([n_envs]), device=device, allow_done_after_reset=True
        )
        self._stream = VmasStream(0)  # VMAS goes on to seed it
        # A user's scenario may need autograd.
        self._skips_autograd = isinstance(scenario, str) and not options.get("grad_enabled")
        # Other options may give a scenario more state.
        is_plain = options.keys() <= {"n_agents", "seed", "continuous_actions"}
        self._is_separable = is_plain and scenario in SEPARABLE_SCENARIOS
        with self._simulating():
            self.simulator = vmas.make_env(
                scenario, n_envs, device, max_steps=max_steps, terminated_truncated=True, **options
            )
            observations, infos = self.simulator.get_from_scenario(True, False, True, False)
        self.agent_names = [agent.name for agent in self.simulator.agents]
        team = (n_envs, len(self.agent_names))
        spaces = list(self.simulator.action_space)
        if hasattr(spaces[0], "nvec"):
            raise ValueError("each agent's action must be a bounded vector or one discrete choice")
        action = padded_action_spec(spaces).to(self.device)
        self._width = max(_flattened(observation).shape[1] for observation in observations)
        observed: dict[str, Any] = {"observation": Unbounded((*team, self._width))}
        self._mask = None
        self._action_sizes = [math.prod(space.shape) for space in spaces]
        if isinstance(action, Categorical) and len({space.n for space in spaces}) > 1:
            legal = torch.arange(action.space.n) < torch.tensor([[int(s.n)] for s in spaces])
            self._mask = legal.to(self.device).repeat(n_envs, 1, 1)
            observed["action_mask"] = flags(*self._mask.shape)
        scalars = (name for info in infos for name, x in info.items() if _is_scalar(x, n_envs))
        self._info_names = list(dict.fromkeys(scalars))
        if self._info_names:
            observed["info"] = Composite(
                {name: Unbounded((*team, 1)) for name in self._info_names}, shape=team
            )

        def for_agents(specs: dict[str, Any]) -> Composite:
            return Composite(agents=Composite(specs, shape=team), shape=[n_envs]).to(self.device)

        self.observation_spec = for_agents(observed)
        self.action_spec = for_agents({"action": action.expand(n_envs, *action.shape)})
        self.reward_spec = for_agents({"reward": Unbounded((*team, 1))})
        ends = {name: flags(n_envs, 1) for name in ("done", "terminated", "truncated")}
        self.done_spec = Composite(ends, shape=[n_envs]).to(self.device)

    @contextlib.contextmanager
    def _simulating(self) -> Iterator[None]:
        """A step is thousands of tiny operations, which inference mode makes cheaper."""
        mode = torch.inference_mode if self._skips_autograd else contextlib.nullcontext
        with self._stream.active(), mode():
            yield

    def _set_seed(self, seed: int | None) -> None:
        with self._simulating():
            self.simulator.seed(seed)

    def _reset(self, tensordict: TensorDictBase | None, **_: Any) -> TensorDictBase:
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        with self._simulating():
            if chosen is None or chosen.all():
                self.simulator.reset(return_observations=False)
            elif self._is_separable and chosen.sum() > _FEW_RESETS:
                reset_together(self.simulator, chosen)
            else:
                for index in chosen.flatten().nonzero().flatten().tolist():
                    self.simulator.reset_at(index, return_observations=False)
            observations, *ends, infos = self.simulator.get_from_scenario(True, False, True, True)
        return self._result(observations, infos, *ends)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = tensordict.get(ACTION).reshape(*self.batch_size, len(self.agent_names), -1)
        own = [actions[:, agent, :size] for agent, size in enumerate(self._action_sizes)]
        with self._simulating():
            observations, rewards, terminated, truncated, infos = self.simulator.step(own)
        reward = torch.stack([reward.reshape(-1, 1) for reward in rewards], 1).float()
        return self._result(observations, infos, terminated, truncated, reward=reward)

    def _result(
        self, observations: Any, infos: Any, terminated: Tensor, truncated: Tensor, **agents: Any
    ) -> TensorDictBase:
        flat = map(_flattened, observations)
        padded = [
            x if x.shape[1] == self._width else pad(x, (0, self._width - x.shape[1])) for x in flat
        ]
        agents["observation"] = torch.stack(padded, 1)
        if self._mask is not None:
            agents["action_mask"] = self._mask
        if self._info_names:
            absent = torch.full(self.batch_size, torch.nan, device=self.device)
            agents["info"] = {
                name: torch.stack(
                    [info.get(name, absent).reshape(-1, 1).float() for info in infos], 1
                )
                for name in self._info_names
            }
        ends = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        team = TensorDict(agents, (*self.batch_size, len(self.agent_names)), device=self.device)
        result = {name: flag.view(-1, 1).clone() for name, flag in ends.items()} | {"agents": team}
        return TensorDict(result, self.batch_size, device=self.device)

    def render(self) -> np.ndarray:
        """The first environment, as `[height, width, 3]`."""
        from marlx.train.vmas_picture import draw_world

        return draw_world(self.simulator.world)


def _flattened(observation: Any) -> Tensor:
    if isinstance(observation, Mapping):
        return torch.cat([_flattened(part) for part in observation.values()], 1)
    return observation.reshape(len(observation), -1).float()


def _is_scalar(info: Any, n_envs: int) -> bool:
    return isinstance(info, Tensor) and info.shape in ((n_envs,), (n_envs, 1))


def _takes_n_agents(scenario: Any) -> bool:
    parameters = inspect.signature(scenario.make_world).parameters.values()
    return any(p.name == "n_agents" or p.kind is p.VAR_KEYWORD for p in parameters)


def make_scenarios(
    name: str,
    scenario: Any,
    n_envs: int,
    n_agents: int | None,
    seed: int,
    actions: str | None,
    device: str,
    options: dict[str, Any],
    default_steps: int,
) -> Scenarios:
    """`scenario` is one of `SCENARIOS`, or a `BaseScenario`. Errors call it `name`."""
    request = " and ".join(
        [f"a team of {n_agents}"] * (n_agents is not None) + [str(options)] * bool(options)
    )
    max_steps = options.pop("max_steps", None)
    max_steps = default_steps if max_steps is None else max_steps
    if not isinstance(max_steps, int) or not 0 < max_steps < 2**63:
        raise UsageError(f"max_steps must be a whole number above 0, got {max_steps!r}")
    if n_agents is not None and (isinstance(scenario, str) or _takes_n_agents(scenario)):
        options["n_agents"] = n_agents
    is_continuous = actions != "discrete"
    try:
        with warnings.catch_warnings():
            # Scenarios only warn of arguments that they ignore. The caller checks n_agents.
            warnings.filterwarnings("error", "Scenario kwargs")
            warnings.filterwarnings("ignore", r"Scenario kwargs: {'n_agents': \d+}")
            # With no room for the agents, VMAS warns and goes on searching for ever.
            warnings.filterwarnings("error", "It is taking many iterations to spawn")
            return Scenarios(
                scenario,
                n_envs,
                max_steps,
                device,
                seed=seed,
                continuous_actions=is_continuous,
                **options,
            )
    except UserWarning as error:
        fault = "has no room for" if "spawn" in str(error) else "does not take"
        raise UsageError(f"{name} {fault} {request}") from error
    except (AssertionError, TypeError, ValueError) as error:  # how scenarios refuse arguments
        reason = f": {error}" if str(error) else ""
        raise UsageError(f"{name} refuses {request or 'to start'}{reason}") from error

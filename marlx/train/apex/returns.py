"""n-step returns over a stream of batches."""

from tensordict import TensorDictBase
from torchrl.data import MultiStep

from marlx.train.keys import REWARD

STEPS_TO_NEXT = "steps_to_next_obs"  # torchrl's TD0 raises gamma to this power


class NStepReturns:
    """Turns consecutive batches `[envs, time]` into transitions that span `n_steps` steps.

    "next" then holds the discounted sum of the rewards, and everything else from the last step
    summed. Only the end of an episode cuts a sum short: a batch's last steps wait for the next one.
    """

    def __init__(self, n_steps: int, gamma: float) -> None:
        self._multi_step = MultiStep(gamma, n_steps)
        self._multi_step.reward_keys = (REWARD,)
        # By default the flags stay those of the first step, and the loss bootstraps past the end.
        self._multi_step.done_keys = ()
        self._waiting: list[TensorDictBase] = []

    def push(self, batch: TensorDictBase) -> TensorDictBase:
        """The transitions that `batch` completes. It needs at least `n_steps` steps."""
        steps = TensorDictBase.cat([*self._waiting, batch], -1)
        whole = steps.shape[-1] - (self._multi_step.n_steps - 1)
        self._waiting = [steps[:, whole:]] if whole < steps.shape[-1] else []
        return self._transitions(steps)[:, :whole]

    def flush(self) -> TensorDictBase | None:
        """The steps that still wait, if any, with sums as long as they can be."""
        return self._transitions(self._waiting.pop()) if self._waiting else None

    def _transitions(self, steps: TensorDictBase) -> TensorDictBase:
        result = self._multi_step(steps)
        spans = result[STEPS_TO_NEXT][..., None, None].expand_as(result["next", REWARD])
        return result.set(STEPS_TO_NEXT, spans)

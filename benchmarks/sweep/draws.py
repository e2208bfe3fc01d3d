"""One case of the sweep, and what it is expected to cost."""

from typing import NamedTuple

from benchmarks.problems import mlp, recurrent
from benchmarks.problems.cells import CELLS
from benchmarks.problems.layout import Sharing

ENSEMBLE_TEAMS = 2

# The estimates are fixed, so that a seed gives the same cases everywhere. They are for the slowest
# peer on one AVX2 core, where torch has no fast half-precision products.
FLOPS_PER_SECOND = {
    "float32": 40e9,
    "float64": 20e9,
    "bfloat16": 1.5e9,
    "float16": 1.5e9,
    "autocast": 1.5e9,
}
SECONDS_PER_VALUE = 3e-9  # To write an intermediate result into fresh memory.
SECONDS_PER_WEIGHT = 1e-9  # To stream it from memory.
SECONDS_PER_STEP = 250e-6  # Python and the dispatcher, in a time loop.
# With a float64 reference beside it: its weights are held twice, and each contender's once.
BYTES_PER_WEIGHT, BYTES_PER_VALUE = 32, 8
# How many networks an interface holds, and how many passes through them it makes.
NETWORKS = {"vmap": (ENSEMBLE_TEAMS, ENSEMBLE_TEAMS), "sac": (4, 6), "ppo": (2, 2)}


class Draw(NamedTuple):
    number: int
    family: str
    interface: str
    sharing: Sharing
    activation: str | None
    dtype: str
    threads: int
    backward: bool
    shape: mlp.Shape | recurrent.Shape

    @property
    def task(self) -> str:
        return "forward+backward" if self.backward else "forward"

    @property
    def flops(self) -> int:
        """Of one network's pass."""
        if isinstance(self.shape, mlp.Shape):
            forward, backward = self.shape.flops(self.sharing)
        else:
            forward, backward = self.shape.flops(CELLS[self.family], self.sharing)
        return forward + self.backward * backward

    @property
    def total_flops(self) -> int | None:
        """None in a loss, whose networks differ in shape."""
        if self.interface in ("sac", "ppo"):
            return None
        return self.flops * (ENSEMBLE_TEAMS if self.interface == "vmap" else 1)

    @property
    def product_seconds(self) -> float:
        return self.flops / FLOPS_PER_SECOND[self.dtype] / self.threads

    def estimate(self) -> tuple[float, float]:
        """The seconds of the slowest contender's call, and the bytes that the whole case holds."""
        shape, sharing = self.shape, self.sharing
        agents, rows, hidden = shape.agents, shape.rows, shape.hidden
        width, distinct = sharing.width(agents, shape.inputs), sharing.distinct(agents)
        if isinstance(shape, mlp.Shape):
            steps, outputs, inner = 1, shape.outputs, 4 * hidden
            once, every_step = hidden * (width + hidden + outputs), 0
        else:
            columns = CELLS[self.family].gates * hidden
            steps, outputs, inner = shape.steps, hidden, 4 * columns
            once, every_step = columns * width, columns * hidden
        if self.interface in ("sac", "ppo"):
            distinct = agents  # The actors.
        values = rows * steps * (distinct * inner + 2 * agents * (shape.inputs + outputs))
        sets, (networks, passes) = sharing.sets(agents), NETWORKS.get(self.interface, (1, 1))
        memory_bound = SECONDS_PER_VALUE * values
        memory_bound += SECONDS_PER_WEIGHT * sets * (once + steps * every_step)
        seconds = self.product_seconds
        seconds += (1 + 2 * self.backward) * (memory_bound + SECONDS_PER_STEP * steps)
        held = BYTES_PER_WEIGHT * sets * (once + every_step) + BYTES_PER_VALUE * values
        return passes * seconds, networks * (1 + self.backward / 2) * held

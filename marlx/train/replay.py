"""torchrl's replay buffer, with a copy on disk from which a run resumes."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torchrl.data import LazyTensorStorage, ReplayBuffer

from marlx.train import storage
from marlx.train.config import ReplayConfig

REPLAY_DIRECTORY = "replay"
_SAMPLE_BYTES = 2**22  # drawn in one call; few enough to stay in the cache


class Replay:
    """Each batch is written once, to a file of its own, so a checkpoint only counts the files."""

    def __init__(self, out: Path, config: ReplayConfig) -> None:
        self.directory, self.config = out / REPLAY_DIRECTORY, config
        self.buffer: Any = None  # its capacity depends on the size of a row
        self.batches = range(0)  # those that the buffer holds
        self._checkpointed = self.batches

    def extend(self, rows: TensorDictBase) -> None:
        """Add a batch `[rows, ...]`. All batches have the same shape."""
        self.directory.mkdir(exist_ok=True)
        for path in self.directory.glob("[0-9]*.pt"):
            if int(path.stem) not in self.batches and int(path.stem) not in self._checkpointed:
                path.unlink()
        batch = {"shape": list(rows.shape), "rows": rows.to_dict()}
        storage.save(batch, self._path(self.batches.stop))
        self._add(batch)

    def minibatches(self) -> Iterator[TensorDictBase]:
        """`config.updates` of them, drawn uniformly. A draw's cost is mostly per call."""
        size, updates = self.config.minibatch_rows, self.config.updates
        at_once = max(1, _SAMPLE_BYTES // (size * self._row_bytes))
        for done in range(0, updates, at_once):
            yield from self.buffer.sample(size * min(at_once, updates - done)).split(size)

    def state_dict(self) -> dict[str, int]:
        self._checkpointed = self.batches
        return {"start": self.batches.start, "stop": self.batches.stop}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._checkpointed = range(state["start"], state["stop"])
        self.batches = self._checkpointed[:0]
        for number in self._checkpointed:
            self._add(storage.load(self._path(number)))

    def _add(self, batch: dict[str, Any]) -> None:
        config = self.config
        rows = TensorDict(batch["rows"], batch["shape"]).to(config.device)
        if self.buffer is None:
            self._row_bytes = rows.bytes(count_duplicates=True) // len(rows)
            capacity = min(
                config.buffer_frames // config.row_frames,
                int(config.buffer_gigabytes * 1e9) // self._row_bytes,
                math.ceil(config.frames / rows.numel()) * len(rows),
            )
            capacity = max(capacity, len(rows))
            self._most_batches = math.ceil(capacity / len(rows))
            self.buffer = ReplayBuffer(storage=LazyTensorStorage(capacity, device=config.device))
        self.buffer.extend(rows)
        self.batches = range(self.batches.start, self.batches.stop + 1)[-self._most_batches :]

    def _path(self, number: int) -> Path:
        return self.directory / f"{number:06}.pt"

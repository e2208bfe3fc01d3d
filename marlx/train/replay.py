"""torchrl's replay buffer, with a copy on disk from which a run resumes."""

import math
import secrets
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
    """Each batch is written once, to a file of its own, so a checkpoint only counts the files.

    The files' names end in a random tag of this run's, so that no other file is overwritten or
    deleted. Format 1 had no tag, and the batches written under it keep their names.
    """

    def __init__(self, out: Path, config: ReplayConfig) -> None:
        self.directory, self.config = out / REPLAY_DIRECTORY, config
        self.buffer: Any = None  # its capacity depends on the size of a row
        self.batches = range(0)  # the numbers of those that the buffer holds
        self._checkpointed = self.batches  # and of those that the last checkpoint needs
        self._on_disk: set[int] = set()
        self._tag, self._first_tagged = secrets.token_hex(4), 0

    def extend(self, rows: TensorDictBase) -> None:
        """Add a batch `[rows, ...]`. All batches have the same shape."""
        with storage.writing(self.directory):
            self.directory.mkdir(exist_ok=True)
            for number in self._on_disk.difference(self.batches, self._checkpointed):
                self._path(number).unlink(missing_ok=True)
                self._on_disk.remove(number)
        batch = {"shape": list(rows.shape), "rows": rows.to_dict()}
        storage.save(batch, self._path(self.batches.stop))
        self._on_disk.add(self.batches.stop)
        self._add(batch)

    def minibatches(self) -> Iterator[TensorDictBase]:
        """`config.updates` uniform minibatches. Several are drawn at once, which is faster."""
        size, updates = self.config.minibatch_rows, self.config.updates
        at_once = max(1, _SAMPLE_BYTES // (size * self._row_bytes))
        for done in range(0, updates, at_once):
            yield from self.buffer.sample(size * min(at_once, updates - done)).split(size)

    def state_dict(self) -> dict[str, Any]:
        self._checkpointed = self.batches
        names = {"tag": self._tag, "first_tagged": self._first_tagged}
        return {"start": self.batches.start, "stop": self.batches.stop, **names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._checkpointed = range(state["start"], state["stop"])
        self._tag = state.get("tag", self._tag)
        self._first_tagged = state.get("first_tagged", state["stop"])
        # The run may also have left batches that are older or newer than its checkpoint.
        numbers = (path.name.removesuffix(f"-{self._tag}.pt") for path in self.directory.glob("*"))
        tagged = {int(n) for n in numbers if n.isdecimal() and int(n) >= self._first_tagged}
        self._on_disk = {*self._checkpointed, *tagged}
        self.batches = self._checkpointed[:0]
        for number in self._checkpointed:
            self._add(storage.load(self._path(number)))

    def _add(self, batch: dict[str, Any]) -> None:
        config = self.config
        rows = TensorDict(batch["rows"], batch["shape"]).to(config.device)
        if self.buffer is None:
            self._row_bytes = rows.bytes(count_duplicates=True) // len(rows)
            batches = math.ceil(config.frames / (len(rows) * config.row_frames))
            capacity = min(
                config.buffer_frames // config.row_frames,
                int(config.buffer_gigabytes * 1e9) * config.seeds // self._row_bytes,
                max(batches, self._checkpointed.stop) * len(rows),
            )
            capacity = max(capacity, len(rows))
            self._most_batches = math.ceil(capacity / len(rows))
            self.buffer = ReplayBuffer(storage=LazyTensorStorage(capacity, device=config.device))
        self.buffer.extend(rows)
        self.batches = range(self.batches.start, self.batches.stop + 1)[-self._most_batches :]

    def _path(self, number: int) -> Path:
        tag = f"-{self._tag}" if number >= self._first_tagged else ""
        return self.directory / f"{number:06}{tag}.pt"

"""A run's directory. The checkpoint is the one source, and the other files are copies from it."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from marlx.train import storage
from marlx.train.checkpoint import CHECKPOINT_FILE, FORMAT, Checkpoint, Progress, read_checkpoint
from marlx.train.config_file import CONFIG_FILE, read_record, write_record
from marlx.train.errors import UsageError
from marlx.train.metrics_file import METRICS_FILE, write_rows

POLICY_FILE = "policy.pt"
BEST_POLICY_FILE = "best_policy.pt"


def seed_directory(out: Path, seed: int) -> Path:
    return out / f"seed-{seed}"


def check_unused(out: Path, *more: str) -> None:
    """Raise if `out` has a file that a new run would write."""
    for name in (CHECKPOINT_FILE, METRICS_FILE, POLICY_FILE, BEST_POLICY_FILE, *more):
        if os.path.lexists(out / name):
            raise UsageError(
                f"{out} already holds a run, or a file named {name}: resume it, move it or choose "
                "another directory"
            )


class RunDirectory:
    """Holds the lock on `out` until it is closed, and writes the checkpoint and its copies.

    The checkpoint is written first, so a kill can leave copies that are one step behind. It
    therefore describes both versions of each, and neither is mistaken for someone else's edit.

    Args:
        record: what to write to `config.json`, or None to leave that file alone.
    """

    def __init__(self, out: Path, resume: bool, record: dict[str, Any] | None) -> None:
        self._out = out
        if resume and not (out / CHECKPOINT_FILE).exists():
            raise UsageError(f"{out / CHECKPOINT_FILE} is missing")
        with storage.writing(out):
            out.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            stack.enter_context(storage.locked(out))
            if not resume:
                check_unused(out, *([CONFIG_FILE] if record else []))
            self._saved = read_checkpoint(out) if resume else None
            self._recognize_files(self._saved, record)
            self._lock = stack.pop_all()

    def close(self) -> None:
        self._lock.close()

    def take_checkpoint(self) -> Checkpoint | None:
        """The checkpoint to resume from. It is handed over once, so that its memory is freed."""
        saved, self._saved = self._saved, None
        return saved

    def _recognize_files(self, saved: Checkpoint | None, record: dict[str, Any] | None) -> None:
        self._config_files = saved["config_files"] if saved else []
        self._unwritten_record = None
        if record is not None:
            found = read_record(self._out)  # the command line has checked it
            self._config_files = [record] if found in (None, record) else [found, record]
            self._unwritten_record = None if found == record else record
        # Format 1 has no digests, so its policy.pt counts as the run's own.
        self._digests = {
            POLICY_FILE: (saved["policy_digests"] or self._digest(POLICY_FILE)) if saved else [],
            BEST_POLICY_FILE: saved["best_digests"] if saved else [],
        }

    def save(self, progress: Progress, columns: Sequence[str]) -> None:
        copies = {POLICY_FILE: storage.serialize(progress["policy"])}
        if progress["best"] is not None:
            copies[BEST_POLICY_FILE] = storage.serialize(progress["best"]["policy"])
        for name, content in copies.items():
            on_disk = self._digest(name)
            if on_disk and on_disk[0] not in self._digests[name]:
                storage.set_aside(self._out / name)
                on_disk = []
            self._digests[name] = [*on_disk, hashlib.sha256(content).hexdigest()]
        checkpoint: Checkpoint = {
            "format": FORMAT,
            "config_files": self._config_files,
            "policy_digests": self._digests[POLICY_FILE],
            "best_digests": self._digests[BEST_POLICY_FILE],
            **progress,
        }
        storage.save(checkpoint, self._out / CHECKPOINT_FILE)

        if self._unwritten_record is not None:
            write_record(self._out, self._unwritten_record)
            self._config_files, self._unwritten_record = [self._unwritten_record], None
        write_rows(self._out, columns, progress["metrics"])
        for name, content in copies.items():
            storage.write(self._out / name, content)

    def _digest(self, name: str) -> list[str]:
        """The digest of that file, or nothing if there is none."""
        path = self._out / name
        return [hashlib.sha256(storage.read(path)).hexdigest()] if path.exists() else []

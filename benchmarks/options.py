"""The options that the commands have in common."""

import argparse
from pathlib import Path

import torch

from benchmarks.machine import CPU_TARGETS


def parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m benchmarks {command}".strip(), description=description
    )
    add = parser.add_argument
    add("--seed", type=seed, default=0, help="of the random shapes, weights and inputs")
    add("--rounds", type=positive, default=7)
    add("--device", type=device, default="cpu")
    add(
        "--cpu-target",
        type=cpu_target,
        choices=CPU_TARGETS,
        help="hold marlx and torch to one instruction set",
    )
    add("--out", type=Path, default="runs/benchmarks", help="directory of the results")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text}")
    return int(text)


def seed(text: str) -> int:
    if abs(int(text)) >= 2**63:
        raise argparse.ArgumentTypeError(f"expected a number that fits 64 bits, got {text}")
    return int(text)


def device(text: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if text not in present:
        raise argparse.ArgumentTypeError(f"expected one of {present} on this machine, got {text!r}")
    return torch.device(text)


def cpu_target(text: str) -> str:
    capability = "avx512_f" if text == "avx512" else text
    if text in CPU_TARGETS and not torch.cpu.get_capabilities().get(capability):
        raise argparse.ArgumentTypeError(f"expected a target that this processor has, got {text}")
    return text


def make_out(parser: argparse.ArgumentParser, out: Path) -> None:
    """Before the run, whose figures would otherwise be lost."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out: expected a directory, got {out} ({error.strerror})")

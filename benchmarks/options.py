"""The options that the suites and the sweep have in common."""

import argparse
from pathlib import Path

import torch

from benchmarks.machine import CPU_TARGETS


def parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m benchmarks {command}".strip(), description=description
    )
    add = parser.add_argument
    add("--seed", type=int, default=0, help="of the random shapes, weights and inputs")
    add("--rounds", type=positive, default=7)
    add("--device", type=torch.device, default="cpu")
    add("--cpu-target", choices=CPU_TARGETS, help="hold marlx and torch to one instruction set")
    add("--out", type=Path, default="runs/benchmarks", help="directory of the results")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text}")
    return int(text)

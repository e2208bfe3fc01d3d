"""The `marlx` command. Only `train` and `eval` import torchrl and the `train` extra."""

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

import marlx
from marlx.train.errors import Refusal, require

RECIPES = {
    "mappo": "on-policy: PPO with centralized critics",
    "ippo": "on-policy: PPO with independent critics",
    "masac": "off-policy, continuous actions: SAC with centralized critics",
    "iql": "off-policy, discrete actions: independent Q-learning",
    "qmix": "off-policy, discrete actions: Q-learning of the team's value",
    "apex": "off-policy, discrete actions: Ape-X, with actors on Ray",
}
_EXTRAS = {"apex": "ray"}  # an extra is named after the package that it brings


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> None:
    try:
        _dispatch(argv)
    except KeyboardInterrupt:
        print("marlx: interrupted", file=sys.stderr)
        sys.exit(130)
    except Refusal as error:
        print("marlx: error:", *str(error).split(), file=sys.stderr)
        sys.exit(2)


def load_recipe(name: str) -> ModuleType:
    if name in _EXTRAS:
        require(_EXTRAS[name], _EXTRAS[name])
    return importlib.import_module(f"marlx.train.{name}")


def _dispatch(argv: Sequence[str] | None) -> None:
    parser = Parser(prog="marlx", description=marlx.__doc__)
    commands = parser.add_subparsers(required=True)
    info = commands.add_parser("info", help="show the version and the kernels in use")
    info.set_defaults(command="info")
    # These parse their own flags, which come from the recipes' configs.
    recipes = commands.add_parser("train", help="train a team").add_subparsers(required=True)
    for name, summary in RECIPES.items():
        recipes.add_parser(name, help=summary, add_help=False).set_defaults(command=name)
    evaluation = commands.add_parser("eval", help="play a run's checkpoint", add_help=False)
    evaluation.set_defaults(command="eval")

    args, flags = parser.parse_known_args(argv)
    if args.command == "info":
        parser.parse_args(argv)
        for name, value in marlx.info().items():
            print(f"{name}: {value}")
        return

    for package in ("tqdm", "matplotlib"):
        require(package, "train")
    from marlx.train import commands as run

    logging.getLogger("torchrl").setLevel(logging.WARNING)  # its notes break up the progress bar
    if args.command == "eval":
        run.evaluate(flags)
    else:
        run.train(args.command, flags)

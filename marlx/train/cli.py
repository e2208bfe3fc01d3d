"""The `marlx` command. All but `info` import torchrl and the `train` extra."""

import logging
import sys
from collections.abc import Sequence
from importlib import import_module

import marlx
from marlx.train.allocator import keep_freed_memory
from marlx.train.errors import Parser, RunError, UsageError, require
from marlx.train.recipes import RECIPES


def main(argv: Sequence[str] | None = None) -> None:
    try:
        _dispatch(argv)
    except KeyboardInterrupt:
        print("marlx: interrupted", file=sys.stderr)
        sys.exit(130)
    except (UsageError, RunError) as error:
        print("marlx: error:", *map(str.strip, str(error).splitlines()), file=sys.stderr)
        sys.exit(2)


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
    plot = commands.add_parser("plot", help="draw runs' curves, over their seeds", add_help=False)
    plot.set_defaults(command="plot")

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
    elif args.command == "plot":
        import_module("marlx.train.plot").main(flags)
    else:
        keep_freed_memory()
        run.train(args.command, flags)

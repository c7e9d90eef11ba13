"""The ``tilewright`` command. Only a command that runs imports TVM."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..programs.errors import Error, unknown_name

_USER_MISTAKE, _INTERRUPTED = 2, 130
_PROGRAM_HELP = "a TVMScript file, or a workload such as matmul:m=1024,n=1024,k=1024,dtype=float64"


class _Parser(argparse.ArgumentParser):
    def _check_value(self, action: argparse.Action, value: object) -> None:
        if action.choices is not None and value not in action.choices:
            kind = "form" if action.option_strings else "command"
            self.error(unknown_name(kind, value, action.choices))

    def error(self, message: str) -> NoReturn:
        self.exit(_USER_MISTAKE, f"{self.format_usage()}tilewright: {message}\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="tilewright",
        description="Tune, check and inspect tensor programs.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def on_a_program(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("program", metavar="PROGRAM", help=_PROGRAM_HELP)
        command.add_argument("--entry", metavar="NAME", help="the function to take from the file")
        command.add_argument(
            "--target", default="cpu", help="cpu (the default), cpu:threads=1, vulkan, mpi:2x2"
        )
        command.add_argument(
            "--db", metavar="FILE", help="the records (default: in your cache folder)"
        )
        command.add_argument("--schedule", metavar="FILE", help="a file that defines schedule(sch)")
        return command

    tune = on_a_program("tune", "search for the fastest schedule")
    tune.add_argument("--trials", type=int, metavar="N", help="measure at most N candidates")
    tune.add_argument(
        "--seconds", type=float, metavar="S", help="search for S seconds (60 with no budget)"
    )
    tune.add_argument("--seed", type=int, default=0, metavar="N")
    tune.add_argument(
        "--spread", action="store_true", help="under mpiexec, let the other ranks run the trials"
    )
    for command in (tune, on_a_program("run", "compile, check and time a program")):
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    show = on_a_program("show", "print a program's best schedule, or its code")
    show.add_argument(
        "--as",
        dest="form",
        choices=("tir", "schedule", "asm", "llvm", "spirv", "plan"),
        default="tir",
    )
    export = on_a_program("export", "write a Vulkan kernel to a folder, for tw.load_kernel")
    export.add_argument("-o", dest="folder", metavar="DIR", required=True)
    commands.add_parser("targets", help="describe the targets on this machine")
    model = commands.add_parser("model", help="train or judge the CPU's cost model")
    actions = model.add_subparsers(dest="action", required=True, metavar="ACTION")
    train = actions.add_parser("train", help="learn from a database's trials", allow_abbrev=False)
    train.add_argument("-o", dest="model", metavar="FILE", help="default: where tuning finds it")
    judge = actions.add_parser("eval", help="rank a database's trials", allow_abbrev=False)
    judge.add_argument("--model", metavar="FILE", help="default: the one that tuning uses")
    for action in (train, judge):
        action.add_argument(
            "--db", metavar="FILE", help="the records (default: in your cache folder)"
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        from . import commands

        if (text := commands.output_of(options)) is not None:
            print(text, flush=True)
    except Error as error:
        print(f"tilewright: {error}", file=sys.stderr)
        return _USER_MISTAKE
    except KeyboardInterrupt:
        print("tilewright: interrupted before there was a result.", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0

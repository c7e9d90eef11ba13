"""The command line's commands, options and help."""

import argparse
from typing import Any, NoReturn, TypeAlias

from tilewright.programs.errors import unknown_name

USER_MISTAKE = 2
"""The exit status for an error in the user's input."""
_PROGRAM_HELP = "a TVMScript or ONNX file, or a workload such as matmul:m=1024,dtype=float64"
_Parser = argparse.ArgumentParser
_Subcommands: TypeAlias = "argparse._SubParsersAction[_Parser]"


class _SuggestingParser(_Parser):
    """Suggests the nearest choice for a misspelled one, and words errors like all of ours."""

    def _check_value(self, action: argparse.Action, value: object) -> None:
        if action.choices is not None and value not in action.choices:
            kind = "form" if action.option_strings else "command"
            self.error(unknown_name(kind, value, action.choices))

    def error(self, message: str) -> NoReturn:
        self.exit(USER_MISTAKE, f"{self.format_usage()}tilewright: {message}\n")


def _command(commands: _Subcommands, name: str, summary: str, *shared: str) -> _Parser:
    """Adds a subcommand. ``shared`` names those of the common options that it takes."""
    command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    options: dict[str, dict[str, Any]] = {
        "--db": {"metavar": "FILE", "help": "the records (default: in your cache folder)"},
        "--json": {"action": "store_true", "help": "print the result as JSON"},
        "--program": {"metavar": "NAME", "help": "only programs with this name or key prefix"},
        "--machine": {"metavar": "TEXT", "help": "only machines with this in their description"},
    }
    for option in shared:
        command.add_argument(option, **options[option])
    return command


def _add_program_commands(commands: _Subcommands) -> None:
    def program_command(name: str, summary: str, *shared: str) -> _Parser:
        command = _command(commands, name, summary, "--db", *shared)
        command.add_argument("program", metavar="PROGRAM", help=_PROGRAM_HELP)
        command.add_argument("--entry", metavar="NAME", help="the function to take from the file")
        command.add_argument(
            "--target", default="cpu", help="cpu (the default), cpu:threads=1, vulkan, mpi:2x2"
        )
        command.add_argument("--schedule", metavar="FILE", help="a file that defines schedule(sch)")
        command.add_argument(
            "--size",
            dest="sizes",
            action="append",
            default=[],
            metavar="NAME=VALUES",
            help="the values of a symbolic size to be fast at: n=1:512, n=8:512:8 or n=1,1,128",
        )
        command.add_argument(
            "--no-algebra",
            dest="algebra",
            action="store_false",
            help="apply no identity, such as a running softmax or Winograd's convolution",
        )
        return command

    tune = program_command("tune", "search for the fastest schedule", "--json")
    tune.add_argument("--trials", type=int, metavar="N", help="measure at most N candidates")
    tune.add_argument(
        "--seconds", type=float, metavar="S", help="search for S seconds (60 with no budget)"
    )
    tune.add_argument("--seed", type=int, default=0, metavar="N")
    tune.add_argument(
        "--spread", action="store_true", help="under mpiexec, let the other ranks run the trials"
    )
    program_command("run", "compile, check and time a program", "--json")
    show = program_command("show", "print a program's best schedule, or its code")
    forms = ("tir", "schedule", "asm", "llvm", "spirv", "plan")
    show.add_argument("--as", dest="form", choices=forms, default="tir")
    program_command("explain", "say where a kernel's time goes, and why", "--json")
    export = program_command("export", "write a kernel to a folder, for C or tw.load_kernel")
    export.add_argument("-o", dest="folder", metavar="DIR", required=True)
    export.add_argument("--name", help="the C function is tw_NAME (default: the program's name)")


def _add_sweep_commands(commands: _Subcommands) -> None:
    sweep = _command(commands, "sweep", "tune and time all that a file lists", "--db", "--json")
    sweep.add_argument("file", metavar="SWEEP.toml")
    sweep.add_argument("-o", dest="folder", metavar="DIR", help="default: SWEEP-results")
    sweep.add_argument("--check", action="store_true", help="check the file, and run nothing")
    sweep.add_argument("--fresh", action="store_true", help="measure finished points again")
    compare = _command(commands, "compare", "name the regressions between two sweeps")
    for name in ("old", "new"):
        compare.add_argument(name, metavar=name.upper(), help="a results.json, or its folder")
    compare.add_argument(
        "--threshold", type=float, default=0.05, help="the least change to count (default: 0.05)"
    )
    report = _command(commands, "report", "write the records as one HTML page", "--db", "--program")
    report.add_argument("-o", dest="file", metavar="FILE", default="report.html")


def _add_record_commands(commands: _Subcommands) -> None:
    def actions_of(name: str, summary: str) -> _Subcommands:
        command = _command(commands, name, summary)
        return command.add_subparsers(dest="action", required=True, metavar="ACTION")

    actions, filters = actions_of("db", "list, merge or prune records"), ("--program", "--machine")
    _command(actions, "list", "list the programs and machines", "--db", "--json", *filters)
    merge = _command(actions, "merge", "add other databases' records to --db", "--db")
    merge.add_argument("sources", nargs="+", metavar="SOURCE")
    prune = _command(actions, "prune", "delete all but the best trials", "--db", *filters)
    prune.add_argument("--keep", type=int, required=True, metavar="N", help="for each program")
    prune.add_argument("--dry-run", action="store_true", help="only count what would go")
    actions = actions_of("model", "train or judge a cost model")
    train = _command(actions, "train", "learn from a database's trials", "--db")
    train.add_argument("-o", dest="model", metavar="FILE", help="default: where tuning finds it")
    evaluate = _command(actions, "eval", "rank a database's trials", "--db")
    evaluate.add_argument("--model", metavar="FILE", help="default: the one that tuning uses")
    for command in (train, evaluate):
        command.add_argument("--target", default="cpu", help="cpu (the default), or a Vulkan one")


def parser() -> _Parser:
    root: _Parser = _SuggestingParser(
        "tilewright", description="Tune, check and inspect tensor programs.", allow_abbrev=False
    )
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_program_commands(commands)
    _add_sweep_commands(commands)
    _command(commands, "targets", "describe the targets on this machine")
    _add_record_commands(commands)
    return root

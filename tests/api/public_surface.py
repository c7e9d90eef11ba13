"""Describe the public names, their parameters and the command line's flags as plain data.

Run as a script at a release, it prints the next ``released_surface.json``.
"""

import argparse
import inspect
import json

import tilewright as tw
from tilewright.cli.parser import parser

WORKLOADS = """matmul matmul_prime matmul_f64 int8_matmul_add dense_gelu batch_matmul gemv conv_relu
depthwise softmax layer_norm attention"""
METHODS = {
    "Program": "script specialize with_encoding",
    "Trace": "as_python to_json from_json apply_to_schedule",
    "Kernel": "bind source export",
}


def public_callables():
    found = {name: getattr(tw, name) for name in tw.__all__}
    found = {name: value for name, value in found.items() if inspect.isfunction(value)}
    found |= {f"workloads.{name}": getattr(tw.workloads, name) for name in WORKLOADS.split()}
    for owner, names in METHODS.items():
        found |= {f"{owner}.{name}": getattr(getattr(tw, owner), name) for name in names.split()}
    for owner in (tw.Schedule, tw.Grid):
        found[owner.__name__] = owner
        for name, method in inspect.getmembers(owner, callable):
            if not name.startswith("_"):
                found[f"{owner.__name__}.{name}"] = method
    return found


def parameters_of(function):
    """Each parameter as text, such as ``keyword-only db=None``. Annotations are left out."""
    return [
        f"{p.kind.description} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
    ]


def flags_of(command, path="tilewright"):
    flags = {path: []}
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subcommand in action.choices.items():
                flags |= flags_of(subcommand, f"{path} {name}")
        else:
            flags[path] += action.option_strings
            flags[path] += [f"{action.option_strings}={choice}" for choice in action.choices or ()]
    return flags


def surface():
    return {
        "names": sorted(tw.__all__),
        "parameters": {name: parameters_of(value) for name, value in public_callables().items()},
        "flags": flags_of(parser()),
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))

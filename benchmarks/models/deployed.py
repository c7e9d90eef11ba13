"""Takes models from their ONNX files to other places.

    python -m benchmarks.models.deployed COMMAND NAME ...

memory    compares the peak memory of an export, called from C, with that of ONNX Runtime,
          less what Python takes after its imports
vulkan    compares the results on a Vulkan device with PyTorch's
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import tilewright as tw
from benchmarks.models.pretrained import MODELS, ModelCase
from benchmarks.models.speed import onnx_file, relative_error

_CALLER = """#include <stdio.h>
#include <stdlib.h>
#include "tw_model.h"
static void *array(size_t bytes, const char *file) {{
    void *data = malloc(bytes);
    if (file && !fread(data, bytes, 1, fopen(file, "rb"))) exit(2);
    return data;
}}
int main(void) {{
    void *arrays[] = {{{arrays}}};
    for (int call = 0; call < 5; call++) if (tw_model({arguments})) return 1;
    FILE *result = fopen("result.bin", "wb"), *status = fopen("/proc/self/status", "r");
    for (int c; (c = fgetc(status)) != EOF;) putchar(c);
    return !fwrite(arrays[{first_output}], {output_bytes}, 1, result) || fclose(result);
}}
"""
_RUNTIME = """import sys, numpy, onnxruntime
if sys.argv[1:]:
    session = onnxruntime.InferenceSession(sys.argv[1])
    inputs = {x.name: numpy.load(f"{n}.npy") for n, x in enumerate(session.get_inputs())}
    for _ in range(5):
        session.run(None, inputs)
print(open("/proc/self/status").read())
"""


def _peak_megabytes(folder: Path, *command: object) -> float:
    """Runs a command that prints its own ``/proc/self/status``."""
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, check=True)
    return int(done.stdout.partition(b"VmHWM:")[2].split()[0]) * 1024 / 1e6


def memory(case: ModelCase, path: Path, folder: Path) -> str:
    tw.compile(path).export(folder, name="model")
    expected, arrays = case.module(*case.inputs), []
    for n, array in enumerate(map(np.asarray, case.inputs)):
        np.save(folder / f"{n}.npy", array)
        array.tofile(folder / f"{n}.bin")
        arrays.append(f'array({array.nbytes}, "{n}.bin")')
    arrays += [f"array({result.nbytes}, 0)" for result in expected]
    source = _CALLER.format(
        arrays=", ".join(arrays),
        arguments=", ".join(f"arrays[{n}]" for n in range(len(arrays))),
        first_output=len(case.inputs),
        output_bytes=expected[0].nbytes,
    )
    (folder / "main.c").write_text(source)
    subprocess.run(
        ["cc", "main.c", "-L.", "-ltw_model", f"-Wl,-rpath,{folder}"], cwd=folder, check=True
    )
    ours, python = _peak_megabytes(folder, "./a.out"), (sys.executable, "-c", _RUNTIME)
    theirs = _peak_megabytes(folder, *python, path) - _peak_megabytes(folder, *python)
    found = np.fromfile(folder / "result.bin", "float32").reshape(expected[0].shape)
    error = relative_error(found, expected[:1])
    return f"{ours:.0f} MB from C, ONNX Runtime {theirs:.0f} MB; error {error:.0e}"


def vulkan(case: ModelCase, path: Path, folder: Path) -> str:
    kernel = tw.compile(path, "vulkan")
    error = relative_error(kernel(*map(np.asarray, case.inputs)), case.module(*case.inputs))
    return (
        f"{kernel.origin}, {'checked' if kernel.is_checked else 'not checked'}; error {error:.0e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=("memory", "vulkan"))
    parser.add_argument("names", nargs="+", choices=list(MODELS))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the ONNX files")
    options = parser.parse_args()
    for name in options.names:
        with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
            case, folder = MODELS[name](), Path(temporary)
            path = onnx_file(case, (options.keep or folder).resolve() / f"{name}.onnx")
            command = memory if options.command == "memory" else vulkan
            print(f"{name}: {command(case, path, folder)}", flush=True)


if __name__ == "__main__":
    main()

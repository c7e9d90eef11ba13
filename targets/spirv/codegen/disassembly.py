"""Turning a SPIR-V binary into text, with the Khronos disassembler ``spirv-dis``."""

import shutil
import subprocess

from tilewright.programs.errors import TargetError


def disassemble(code: bytes) -> str:
    if (tool := shutil.which("spirv-dis")) is None:
        raise TargetError("showing SPIR-V needs spirv-dis. Install spirv-tools, or use export.")
    done = subprocess.run([tool, "-"], input=code, capture_output=True, check=False)
    if done.returncode:
        raise TargetError(f"spirv-dis failed, and may be too old: {done.stderr.decode().strip()}")
    return done.stdout.decode()

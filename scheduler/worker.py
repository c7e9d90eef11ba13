"""What runs in a worker process: it compiles, checks and times candidates on request."""

import os
import threading
import time
from multiprocessing.connection import Connection

from ..programs.errors import TargetError
from ..programs.ir import Func
from ..programs.program import Program
from ..programs.reference import Reference
from ..targets.base import Target
from ..targets.kernel import Kernel
from . import timing
from .outcome import Outcome


class Bench:
    def __init__(self, program: Program, target: Target, reference: Reference) -> None:
        self._program, self._target = program, target
        self._specimen = reference.specimen()
        self._kernels: dict[int, Kernel] = {}

    def compile(self, key: int, func: Func) -> Outcome | None:
        try:
            self._kernels[key] = self._target.build(self._program, func)
        except TargetError as error:
            return Outcome("compile", message=str(error))
        return None

    def measure(self, key: int, best_so_far: float) -> Outcome:
        kernel, specimen = self._kernels.pop(key), self._specimen
        specimen.reset()
        first = self._target.time(kernel, specimen.values, 1)
        if fault := specimen.fault():
            return Outcome("wrong", message=fault)
        if first > 1 or first > 0.01 + 5 * best_so_far:
            return Outcome("ok", first)
        return Outcome(
            "ok", timing.trial_latency(self._target, kernel, specimen.values, best_so_far)
        )

    def compare(self, keys: list[int], seconds: float) -> list[float]:
        kernels = [self._kernels.pop(key) for key in keys]
        self._specimen.reset()
        return timing.side_by_side(self._target, kernels, self._specimen.values, seconds)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def serve(descriptor: int, parent: int) -> None:
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    connection = Connection(descriptor)
    try:
        bench = Bench(*connection.recv())
        connection.send(None)
        while True:
            method, arguments = connection.recv()
            connection.send(getattr(bench, method)(*arguments))
    except (EOFError, ConnectionError):
        os._exit(0)

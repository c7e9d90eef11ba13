"""Running fuzz cases in forked children, so that a crash or a hang costs one case."""

import faulthandler
import math
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

_SECONDS_UNTIL_A_HANG = 120
_CASES_PER_CHILD = 250
_FORK = multiprocessing.get_context("fork")
Case = TypeVar("Case")
Result = TypeVar("Result")


def run_in_child(work: Iterable[Result]) -> list[Result]:
    """Runs a lazy iterable in a forked process. Returns its items up to any crash or hang."""
    ours, theirs = _FORK.Pipe(duplex=False)
    if (child := os.fork()) == 0:
        faulthandler.enable()
        faulthandler.register(signal.SIGALRM, chain=True)
        try:
            signal.alarm(_SECONDS_UNTIL_A_HANG)
            for result in work:
                theirs.send(result)
                signal.alarm(_SECONDS_UNTIL_A_HANG)
        except Exception:
            sys.excepthook(*sys.exc_info())
        os._exit(0)
    theirs.close()
    results = []
    with suppress(EOFError):
        while True:
            results.append(ours.recv())
    os.waitpid(child, 0)
    return results


def _judge_all(judge: Callable[[Case], str | None], cases: Sequence[Case]) -> list[str | None]:
    results: list[str | None] = []
    while len(results) < len(cases):
        results += run_in_child(map(judge, cases[len(results) :]))
        if len(results) < len(cases):
            results.append(f"{cases[len(results)]}: crashed or hung")
    return results


def results_in_children(
    judge: Callable[[Case], str | None], cases: Sequence[Case], jobs: int
) -> Iterator[str | None]:
    """Yields what went wrong in each case, or None. A crash or a hang is a failure too."""
    size = min(_CASES_PER_CHILD, math.ceil(len(cases) / jobs))
    batches = [cases[n : n + size] for n in range(0, len(cases), size)]
    with _FORK.Pool(jobs) as pool:
        for results in pool.imap(partial(_judge_all, judge), batches):
            yield from results

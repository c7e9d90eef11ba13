"""How a trial ended."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "compile", "crash", "timeout", "wrong"]
"""A trial succeeded, failed to compile, crashed, took too long or computed wrong results."""


@dataclass(frozen=True)
class Outcome:
    """The result of measuring one candidate. Its field names are columns of the database."""

    status: Status
    latency: float | None = None
    """The seconds that one call takes, or None unless the status is ``ok``."""
    message: str = ""
    machine: str = ""
    """The machine that it ran on, if that differs from the one being tuned for; otherwise empty."""

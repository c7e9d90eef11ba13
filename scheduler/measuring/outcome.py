"""How a trial ended."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "compile", "crash", "timeout", "wrong"]


@dataclass(frozen=True)
class Outcome:
    status: Status
    latency: float | None = None
    """Seconds for one call; only a trial that ended well has one."""
    message: str = ""
    machine: str = ""
    """Where it ran, if that was another kind of machine than the one being tuned for."""

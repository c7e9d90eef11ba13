"""What ``tw.explain`` says of a kernel, as data and as text. This module does not import TVM."""

import json
import textwrap
from dataclasses import asdict, dataclass, field

from tilewright.programs.files import JsonObject
from tilewright.targets.roofline import Roofline

from ..measuring.timing import format_seconds
from .tables import printable

_LINE_WIDTH, _LABEL_WIDTH = 100, 14
_NEAR_THE_BOUND = 0.7
_CALL_SECONDS = 5e-6
"""A group whose bound is under this is mostly the cost of calling it and of starting threads."""


@dataclass(frozen=True)
class GroupExplanation:
    """One distinct group. The field names are stored in the tuning database."""

    blocks: list[str]
    calls: int
    """How many equal groups share this schedule."""
    seconds: float | None
    """Of all those calls together, or None if the kernel cannot run here."""
    operations: float
    bytes: float
    """What one call computes, and the bytes that it touches."""
    dtype: str
    origin: str
    vectorized: list[str] = field(default_factory=list)
    parallel: list[str] = field(default_factory=list)
    packed: list[str] = field(default_factory=list)
    fused: list[str] = field(default_factory=list)
    algebra: list[str] = field(default_factory=list)
    """The steps in use that go beyond reordering a reduction."""
    obstacles: list[str] = field(default_factory=list)

    def bound(self, roofline: Roofline | None, working_set: float) -> str:
        """Says what limits the group, and how near it comes. ``working_set`` is the program's."""
        intensity = f"{self.operations / max(self.bytes, 1):.3g} operations a byte"
        if self.seconds is None:
            return f"not timed, since the kernel cannot run here; {intensity}"
        seconds = self.seconds / self.calls
        flops, bandwidth = self.operations / seconds / 1e9, self.bytes / seconds / 1e9
        if roofline is None:
            rates = f"{flops:.1f} GFLOP/s and {bandwidth:.1f} GB/s"
            return f"{rates}, {intensity}; this machine's limits have not been measured"
        peak, stream = roofline.peak(self.dtype), roofline.bandwidth(max(working_set, 1))
        arithmetic, memory = self.operations / peak, self.bytes / stream
        text = f"arithmetic: {flops:.1f} of {peak / 1e9:.1f} GFLOP/s"
        if memory > arithmetic:
            text = f"memory: {bandwidth:.1f} of {stream / 1e9:.1f} GB/s"
        fraction = max(arithmetic, memory) / seconds
        text += f", {fraction:.0%} of the bound ({intensity})"
        if fraction >= _NEAR_THE_BOUND:
            return f"{text}. No schedule can be much faster"
        if max(arithmetic, memory) < _CALL_SECONDS:
            return f"{text}. It is so small that the cost of a call hides the rest"
        return text


@dataclass(frozen=True)
class Explanation:
    """Where a kernel's time goes. It prints as text, with the slowest group first."""

    program: str
    target: str
    working_set: float
    """The bytes that a whole call touches, which decide what cache the data comes from."""
    groups: list[GroupExplanation]
    notes: list[str] = field(default_factory=list)
    roofline: Roofline | None = None

    @classmethod
    def from_stored(cls, stored: JsonObject, roofline: Roofline | None) -> "Explanation":
        groups = [GroupExplanation(**group) for group in stored["groups"]]
        return cls(**{**stored, "groups": groups, "roofline": roofline})

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def seconds(self) -> float:
        return sum(group.seconds or 0 for group in self.groups)

    def _lines_of(self, number: int, group: GroupExplanation) -> list[str]:
        share = f"{group.seconds / self.seconds:.0%} of the time" if group.seconds else ""
        facts = [share, group.seconds and format_seconds(group.seconds)]
        facts.append(group.calls > 1 and f"for {group.calls} equal groups")
        rows = {
            "blocks": [", ".join(group.blocks)],
            "bound": [group.bound(self.roofline, self.working_set)],
            "schedule": [group.origin],
            "vectorized": group.vectorized or ["nothing"],
            "parallel": group.parallel or ["nothing"],
            "packed": group.packed or ["nothing"],
            "fused": group.fused or ["nothing"],
            "algebra": group.algebra,
            "in the way": group.obstacles,
        }
        lines = ["", f"Group {number}: {', '.join(map(str, filter(None, facts)))}".rstrip(": ")]
        for label, texts in rows.items():
            for n, text in enumerate(texts):
                lines += textwrap.wrap(
                    printable(text),
                    _LINE_WIDTH,
                    initial_indent=f"  {label * (n == 0)}".ljust(_LABEL_WIDTH),
                    subsequent_indent=" " * (_LABEL_WIDTH + 2),
                )
        return lines

    def __str__(self) -> str:
        count = sum(group.calls for group in self.groups)
        total = f"{format_seconds(self.seconds)} in " if self.seconds else ""
        title = f"{self.program} on {self.target}: {total}{count} group{'s' * (count != 1)}"
        lines = [printable(title)]
        lines += (line for note in self.notes for line in textwrap.wrap(note, _LINE_WIDTH))
        for number, group in enumerate(self.groups, 1):
            lines += self._lines_of(number, group)
        return "\n".join(lines)

    __repr__ = __str__

"""``tw.compare_sweeps``: finding regressions between two sweeps. It does not import TVM."""

from dataclasses import dataclass, field
from numbers import Real

from tilewright.programs.errors import Error
from tilewright.programs.files import FileName, JsonObject

from ..measuring.timing import format_seconds
from ..reports.tables import printable
from .results import Results, identity_of, is_unstable, read_results, spread_of

DEFAULT_THRESHOLD = 0.05


@dataclass(frozen=True)
class Changes:
    """What changed between two sweeps. It prints as one line for each change.

    Each list holds lines of text. A line about a point starts with the point's name.
    """

    compared: int
    """The number of points that both sweeps have."""
    regressions: list[str] = field(default_factory=list)
    improvements: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Other differences, such as points that are new or gone, or a change of machine."""

    def __str__(self) -> str:
        kinds = {
            "regression": self.regressions,
            "improvement": self.improvements,
            "note": self.notes,
        }
        lines = [f"{kind}: {line}" for kind, found in kinds.items() for line in found]
        counts = f"{len(self.regressions)} regressed, and {len(self.improvements)} improved"
        return "\n".join([*lines, f"Of {self.compared} points, {counts} beyond noise."])


def _is_slower(row: JsonObject, other: JsonObject, threshold: float) -> bool:
    """Returns whether one result is slower than another beyond noise.

    Its fastest turn must be slower than the other's slowest. It must also be slower by more than
    the threshold after allowing for any slowdown that all its baselines share, since that comes
    from the machine.
    """
    drifts = [
        times["latency"] / other["baselines"][name]["latency"]
        for name, times in row["baselines"].items()
        if name in other["baselines"]
    ]
    drift = max(1, min(drifts, default=1))
    is_apart = row["low"] > other["high"]
    return bool(is_apart and row["latency"] > other["latency"] * drift * (1 + threshold))


def compare_sweeps(
    old: Results | FileName, new: Results | FileName, *, threshold: float = DEFAULT_THRESHOLD
) -> Changes:
    """Finds the points that regressed or improved between two sweeps.

    A point regresses if it now fails, or if it is slower beyond both the noise and the threshold.
    One that is unstable in either sweep gets a note, and no verdict on its speed.

    Args:
        old: The earlier results: what ``tw.sweep`` returned, a ``results.json``, or its folder.
        new: The later results, in any of the same forms.
        threshold: The smallest change in latency that counts, as a fraction.

    Returns:
        Lines of text in ``regressions``, ``improvements`` and ``notes``.
    """
    if not isinstance(threshold, Real) or not 0 <= threshold < 100:
        raise Error(f"the threshold is a fraction such as 0.05, not {threshold!r}.")
    before, after = ({identity_of(row): row for row in read_results(r).rows} for r in (old, new))
    shared = [name for name in after if name in before]
    if not shared:
        raise Error("the two sweeps have no point in common.")
    changes = Changes(len(shared))
    for name in shared:
        was, now = before[name], after[name]
        if now["status"] != "ok":
            listed = changes.regressions if was["status"] == "ok" else changes.notes
            listed.append(f"{name} fails: {printable(now['message'])}")
        elif was["status"] != "ok":
            changes.improvements.append(f"{name} no longer fails")
        elif unstable := {age: r for age, r in (("old", was), ("new", now)) if is_unstable(r)}:
            spreads = " and ".join(f"±{spread_of(r):.0%} {age}" for age, r in unstable.items())
            changes.notes.append(f"{name} is not compared, since it is unstable: {spreads}")
        else:
            times = " to ".join(format_seconds(row["latency"]) for row in (was, now))
            line = f"{name} went from {times} ({now['latency'] / was['latency'] - 1:+.0%})"
            if _is_slower(now, was, threshold):
                changes.regressions.append(line)
            elif _is_slower(was, now, threshold):
                changes.improvements.append(line)
            elif now["low"] > was["high"] * (1 + threshold):
                changes.notes.append(f"{line}, and the baselines slowed as much")
        if was["schedule"] != now["schedule"] and was["status"] == now["status"] == "ok":
            change = printable(f"was {was['schedule']}, and is {now['schedule']}")
            changes.notes.append(f"{name} got another kind of schedule: it {change}")
    changes.notes.extend(f"{name} is gone" for name in before if name not in after)
    changes.notes.extend(f"{name} is new" for name in after if name not in before)
    machines = {(before[name]["machine"], after[name]["machine"]): 0 for name in shared}
    changes.notes.extend(
        printable(f"the machine was {a}, and is {b}") for a, b in machines if a != b
    )
    return changes

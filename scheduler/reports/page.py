"""``tw.report``: one HTML file with no script, which loads nothing."""

import html
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

from tilewright.primitives.core.trace import Trace
from tilewright.programs.errors import Error
from tilewright.programs.files import FileName, write_whole

from ..measuring.timing import format_seconds
from ..records.database import existing
from ..sweeps import results
from . import plots
from .findings import Findings, findings_in

_MOST_ROWS, _MOST_CAUSES, _LONGEST_CELL = 1000, 10, 300
_BYTES_FOR_SCHEDULES = 2_500_000
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Tilewright: {title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 62rem;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }}
h2 {{ margin-top: 2.5rem; border-bottom: 1px solid #ddd }}
nav a {{ margin-right: 1rem; white-space: nowrap }}
svg {{ display: block; max-width: 100%; height: auto; margin: 1rem 0 }}
.wide, pre {{ overflow-x: auto }}
table {{ border-collapse: collapse; font-size: 13px; overflow-wrap: normal }}
th, td {{ text-align: left; padding: .15rem 1rem .15rem 0; border-bottom: 1px solid #eee }}
summary {{ cursor: pointer }}
small {{ color: #666 }}
pre {{ background: #f6f6f6; padding: .75rem; font-size: 12px; user-select: all }}
</style>
<h1>{title}</h1>
<p>{summary}</p>
<nav>{links}</nav>
{sections}
</html>
"""
_NO_SWEEP = "No sweep with baselines is on record."
_NO_TRIAL = "No such trial is on record."


def _svg(figure: Figure, description: str, salt: str) -> str:
    text = io.StringIO()
    # Clip paths get their ids from the salt, and all figures share one page.
    with matplotlib.rc_context({"svg.hashsalt": salt}):
        unwanted = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=unwanted)
    return f'<svg role="img" aria-label="{description}"{text.getvalue().partition("<svg")[2]}'


def _table(headings: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    def line(tag: str, cells: Iterable[Any]) -> str:
        texts = (html.escape(str(cell)[:_LONGEST_CELL]) for cell in cells)
        return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in texts)}</tr>\n"

    body = line("th", headings) + "".join(line("td", row) for row in rows[:_MOST_ROWS])
    rest = f"<p>{len(rows) - _MOST_ROWS:,} more are left out.</p>" * (len(rows) > _MOST_ROWS)
    return f'<div class="wide"><table>{body}</table></div>{rest}' if rows else ""


def _schedules(findings: Findings) -> Iterator[str]:
    tunings, room = [tuning for tuning in findings.tunings if tuning.winner], _BYTES_FOR_SCHEDULES
    for shown, tuning in enumerate(tunings):
        if room < 0:
            yield f"<p>{len(tunings) - shown:,} more are left out.</p>"
            return
        speed = f"{format_seconds(tuning.winner['latency'])}, {tuning.gflops:.1f} GFLOP/s"
        facts = f"{speed}, {tuning.statuses.total():,} trials on {tuning.machine}"
        code = Trace.from_json(tuning.winner["trace"]).as_python()
        entry = (
            f"<details{' open' * (len(tunings) < 3)}><summary>{html.escape(tuning.label)} "
            f"<small>{html.escape(facts)}</small></summary><pre>{html.escape(code)}</pre></details>"
        )
        room -= len(entry.encode())
        yield entry


def _sections(findings: Findings) -> Iterator[tuple[str, str, str]]:
    """Each one's heading, what it shows, and its content."""

    def drawn(heading: str, note: str, plot: Any, otherwise: str, more: str = "") -> Any:
        figures = [_svg(f, heading, f"{heading}{n}") for n, f in enumerate(plot(findings))]
        return heading, note if figures else otherwise, "".join(figures) + more

    points = [[row["sweep"], *results.cells_of(row)] for row in findings.points]
    yield drawn(
        "Against the baselines",
        "Above 1 is faster. A whisker spans the kernel's slowest and fastest turn. "
        f"Of over {plots.MOST_BARS} points, the best and the worst are drawn.",
        plots.ratios,
        _NO_SWEEP,
        _table(["Sweep", *results.HEADINGS], points),
    )
    most = f"Up to {plots.MOST_LINES} programs with the most trials."
    note = f"Up to {plots.MOST_PANELS} programs with the most shapes."
    yield drawn("Speed over shape", note, plots.shapes, _NO_TRIAL)
    yield drawn("Best so far", f"{most} The time of all runs adds up.", plots.progress, _NO_TRIAL)
    note = f"{most} The cost model's estimate before any trial, scaled to each program's median."
    yield drawn("Predicted against measured", note, plots.predictions, _NO_TRIAL)
    note = (
        "Each program's best trial. A CPU's limits are measured in a sweep or a long tuning run; "
        "otherwise the line is only the best that these kernels reached."
    )
    yield drawn("Roofline", note, plots.rooflines, _NO_TRIAL)
    causes = [[f"{n:,} trials", *cause] for cause, n in findings.causes.most_common(_MOST_CAUSES)]
    failed = (row for row in findings.points if row["status"] != "ok")
    causes += [[results.name_of(row), row["status"], row["message"]] for row in failed]
    note = "A failed trial is never returned as a kernel."
    yield drawn(
        "Failures", note, plots.failures, _NO_TRIAL, _table(["What", "Class", "Cause"], causes)
    )
    listed = "".join(_schedules(findings))
    note = "A click selects one. Saved as a file, it serves for <code>--schedule</code>."
    yield "Winning schedules", note if listed else _NO_TRIAL, listed


def report(path: FileName, *, db: FileName | None = None, program: str | None = None) -> None:
    """Write a database's report. ``program`` limits it to a name, or to the start of a key."""
    with existing(db, writes=False) as database, database.transaction(writes=False):
        if Path(path).exists() and Path(path).samefile(database.path):
            raise Error(f"the report would replace the database {database.path}.")
        findings = findings_in(database, program)
    with matplotlib.style.context(["default", plots.STYLE]), warnings.catch_warnings():
        # The browser draws the text, with fonts of its own.
        warnings.filterwarnings("ignore", "Glyph")
        sections = list(_sections(findings))
    counts = {
        "trial": sum(tuning.statuses.total() for tuning in findings.tunings),
        "program": len({tuning.program["key"] for tuning in findings.tunings}),
        "machine": len({tuning.machine for tuning in findings.tunings}),
        "sweep point": len(findings.points),
    }
    page = _PAGE.format(
        title=html.escape(database.path.name),
        summary=", ".join(
            f"{count:,} {what}{'s' * (count != 1)}" for what, count in counts.items()
        ),
        links=" ".join(f'<a href="#part{n}">{s[0]}</a>' for n, s in enumerate(sections)),
        sections="\n".join(
            f'<section id="part{n}"><h2>{heading}</h2><p>{note}</p>{content}</section>'
            for n, (heading, note, content) in enumerate(sections)
        ),
    )
    write_whole({Path(path): page.encode(errors="replace")})

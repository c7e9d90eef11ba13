"""``tw.report``: one self-contained HTML file, with no scripts and no outside resources."""

import html
import io
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import matplotlib.style
from matplotlib.figure import Figure

from tilewright.programs.errors import Error
from tilewright.programs.files import FileName, write_atomically

from ..measuring.timing import format_seconds
from ..records.database import open_existing
from ..sweeps import results
from . import plots
from .report_data import ReportData, TuningHistory, read_report_data

_Plot = Callable[[ReportData], Iterator[Figure]]
_Section = tuple[str, str, str]
"""A section's heading, its caption and its content as HTML."""
_Entry = tuple[str, str, Callable[[], str]]
"""A collapsible element's label, its facts in small print, and what makes its text."""

_MAX_ROWS, _MAX_CAUSES, _LONGEST_CELL = 1000, 10, 300
_BYTES_FOR_SCHEDULES, _BYTES_FOR_EXPLANATIONS = 2_000_000, 700_000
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
    """Returns a figure as an ``<svg>`` element, for use inside HTML."""
    text = io.StringIO()
    # The ids of clip paths come from the salt, and must differ between the figures of one page.
    with matplotlib.rc_context({"svg.hashsalt": salt}):
        unwanted = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=unwanted)
    return f'<svg role="img" aria-label="{description}"{text.getvalue().partition("<svg")[2]}'


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Returns an HTML table of the first rows, or nothing if there are no rows."""

    def line(tag: str, cells: Iterable[object]) -> str:
        texts = (html.escape(str(cell)[:_LONGEST_CELL]) for cell in cells)
        return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in texts)}</tr>\n"

    body = line("th", headings) + "".join(line("td", row) for row in rows[:_MAX_ROWS])
    rest = f"<p>{len(rows) - _MAX_ROWS:,} more are left out.</p>" * (len(rows) > _MAX_ROWS)
    return f'<div class="wide"><table>{body}</table></div>{rest}' if rows else ""


def _collapsed(entries: Sequence[_Entry], bytes_left: int) -> Iterator[str]:
    """Yields each entry as a collapsible element, until they fill some bytes of the page."""
    for shown, (label, facts, text) in enumerate(entries):
        if bytes_left < 0:
            yield f"<p>{len(entries) - shown:,} more are left out.</p>"
            return
        element = (
            f"<details{' open' * (len(entries) < 3)}><summary>{html.escape(label)} "
            f"<small>{html.escape(facts)}</small></summary><pre>{html.escape(text())}</pre></details>"
        )
        bytes_left -= len(element.encode())
        yield element


def _schedule_entry(tuning: TuningHistory) -> _Entry:
    speed = f"{format_seconds(tuning.winner['latency'])}, {tuning.gflops:.1f} GFLOP/s"
    facts = f"{speed}, {tuning.statuses.total():,} trials on {tuning.machine}"
    return tuning.label, facts, tuning.winning_trace.as_python


def _sections(data: ReportData) -> Iterator[_Section]:
    """Yields the sections of the page, in order."""

    def section(heading: str, caption: str, plot: _Plot, if_empty: str, more: str = "") -> _Section:
        figures = [_svg(f, heading, f"{heading}{n}") for n, f in enumerate(plot(data))]
        return heading, caption if figures else if_empty, "".join(figures) + more

    points = [[row["sweep"], *results.cells_of(row)] for row in data.points]
    yield section(
        "Against the baselines",
        "Above 1 is faster, and the axis is logarithmic. A whisker spans the ratios that the "
        "slowest and fastest rounds allow. An unstable point is grey, and has none. "
        f"Of over {plots.MAX_BARS} points, the best and the worst are drawn.",
        plots.ratios,
        _NO_SWEEP,
        _table(["Sweep", *results.HEADINGS], points),
    )
    most = f"Up to {plots.MAX_LINES} programs with the most trials."
    caption = f"Up to {plots.MAX_PANELS} programs with the most shapes."
    yield section("Speed over shape", caption, plots.shapes, _NO_TRIAL)
    if any(tuning.curve for tuning in data.tunings):
        caption = "One kernel for each range. A sweep with baselines adds the libraries' speeds."
        yield section("Speed over a range of sizes", caption, plots.sizes, _NO_TRIAL)
    yield section("Best so far", f"{most} The time of all runs adds up.", plots.progress, _NO_TRIAL)
    caption = f"{most} The cost model's estimate before any trial, scaled to each program's median."
    yield section("Predicted against measured", caption, plots.predictions, _NO_TRIAL)
    caption = (
        "Each program's best trial. A CPU's limits are measured in a sweep or a long tuning run; "
        "otherwise the line is only the best that these kernels reached."
    )
    yield section("Roofline", caption, plots.rooflines, _NO_TRIAL)
    causes = [[f"{n:,} trials", *cause] for cause, n in data.failures.most_common(_MAX_CAUSES)]
    failed = (row for row in data.points if row["status"] != "ok")
    causes += [[results.name_of(row), row["status"], row["message"]] for row in failed]
    yield section(
        "Failures",
        "A failed trial is never returned as a kernel.",
        plots.failures,
        _NO_TRIAL,
        _table(["What", "Class", "Cause"], causes),
    )
    explained = [(t.label, t.machine, text.__str__) for t, text in data.explanations]
    listed = "".join(_collapsed(explained, _BYTES_FOR_EXPLANATIONS))
    caption = "What <code>tw.explain</code> says of the kernel of each program's latest run."
    yield "Where the time goes", caption if listed else "No tuned kernel is on record.", listed
    schedules = [_schedule_entry(tuning) for tuning in data.tunings if tuning.winner]
    listed = "".join(_collapsed(schedules, _BYTES_FOR_SCHEDULES))
    caption = "A click selects one. Saved as a file, it serves for <code>--schedule</code>."
    yield "Winning schedules", caption if listed else _NO_TRIAL, listed


def report(path: FileName, *, db: FileName | None = None, program: str | None = None) -> None:
    """Writes a tuning database as one HTML page of plots, tables and winning schedules.

    Args:
        path: The HTML file to write.
        db: The tuning database, by default the one in your cache folder. It must exist, and may be
            in use by a tuning run.
        program: Limits the report to the programs with this name, or else to those whose key starts
            with it.
    """
    with open_existing(db, writes=False) as database, database.transaction(writes=False):
        if Path(path).exists() and Path(path).samefile(database.path):
            raise Error(f"the report would replace the database {database.path}.")
        data = read_report_data(database, program)
    with matplotlib.style.context(["default", plots.STYLE]), warnings.catch_warnings():
        # A glyph that Matplotlib's fonts lack is no problem, since the browser draws the text.
        warnings.filterwarnings("ignore", "Glyph")
        sections = list(_sections(data))
    counts = {
        "trial": sum(tuning.statuses.total() for tuning in data.tunings),
        "program": len({tuning.program["key"] for tuning in data.tunings}),
        "machine": len({tuning.machine for tuning in data.tunings}),
        "sweep point": len(data.points),
    }
    page = _PAGE.format(
        title=html.escape(database.path.name),
        summary=", ".join(f"{n:,} {what}{'s' * (n != 1)}" for what, n in counts.items()),
        links=" ".join(f'<a href="#part{n}">{s[0]}</a>' for n, s in enumerate(sections)),
        sections="\n".join(
            f'<section id="part{n}"><h2>{heading}</h2><p>{caption}</p>{content}</section>'
            for n, (heading, caption, content) in enumerate(sections)
        ),
    )
    write_atomically({Path(path): page.encode(errors="replace")})

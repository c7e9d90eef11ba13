"""The report's figures. Each public function yields figures, or none if it has no data."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from tilewright.programs.files import JsonObject

from ..sweeps.results import fastest_baseline
from .report_data import ReportData, TuningHistory
from .tables import printable

STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
}
MAX_BARS, MAX_LINES, MAX_DOTS, MAX_PANELS = 80, 10, 2000, 6
_LONGEST_LABEL = 56
_FASTER, _SLOWER, _UNSTABLE = "#1f77b4", "#d95f02", "#bbbbbb"
_Panels = dict[tuple[str, str], dict[str, list[tuple[float, float]]]]
"""By program name and machine, then by series: the GFLOP and the GFLOP/s of each shape."""
_SizeDot = tuple[JsonObject, float, float]
"""Some sizes, the operations of a call at those, and its GFLOP/s."""


def _short(text: str, length: int = _LONGEST_LABEL) -> str:
    """Returns the text as one printable line, cut to a length."""
    text = printable(text)
    return text if len(text) <= length else f"{text[: length - 1]}…"


def _axes(x: str, y: str, height: float = 3.8, title: str = "", logs: str = "") -> Axes:
    """Returns the axes of a new figure. ``logs`` names the logarithmic ones, as in ``"xy"``."""
    axes = Figure((9.5, height)).add_subplot(xlabel=x, ylabel=y)
    axes.set_title(_short(title, 110), loc="left", fontsize=9)
    for name in logs:
        axes.set(**{f"{name}scale": "log"})
        axis = getattr(axes, f"{name}axis")
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())
    return axes


def _finish_figure(axes: Any) -> Figure:
    """Adds logarithmic ticks and a legend of the artists with the gid ``named``, and lays out."""
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            low, high = axis.get_view_interval()
            ticks = range(1, 10) if high < 5 * low else (1, 2, 5) if high < 2000 * low else (1,)
            axis.set_major_locator(LogLocator(subs=list(ticks)))
    if named := [a for a in (*axes.lines, *axes.collections) if a.get_gid() == "named"]:
        # The labels are passed explicitly, or Matplotlib would omit those that start with "_".
        labels = [_short(artist.get_label(), 44) for artist in named]
        axes.legend(named, labels, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
        for artist in named:
            artist.set_gid(None)
    axes.figure.set_layout_engine("constrained")
    return axes.figure


def _most_tuned(tunings: Sequence[TuningHistory], count: int) -> list[TuningHistory]:
    """Returns those with the most trials, among the ones that have a winner."""
    timed = [tuning for tuning in tunings if tuning.winner]
    return sorted(timed, key=lambda tuning: -tuning.statuses.total())[:count]


def _ratio_range(row: JsonObject) -> tuple[float, float]:
    """Returns the ends of a point's whisker. An unstable point's would squeeze all other bars."""
    if row["unstable"] or not row["baselines"]:
        return row["ratio"], row["ratio"]
    baseline = fastest_baseline(row)
    return baseline["low"] / row["high"], baseline["high"] / row["low"]


def ratios(data: ReportData) -> Iterator[Figure]:
    """Draws a bar for each sweep point: its speed relative to its fastest baseline.

    Bars start at 1 on a logarithmic axis, so twice and half the speed are equally long.
    """
    rows = [row for row in data.points if row["ratio"]]
    if len(rows) > MAX_BARS:
        rows.sort(key=lambda row: -row["ratio"])
        rows = rows[: MAX_BARS // 2] + rows[-MAX_BARS // 2 :]
    if not rows:
        return
    varied = [key for key in ("target", "schedule") if len({row[key] for row in rows}) > 1]
    axes = _axes("Speed ÷ the fastest baseline's", "", 0.9 + 0.24 * len(rows), logs="x")
    values, ends = np.array([row["ratio"] for row in rows]), np.array([*map(_ratio_range, rows)]).T
    colours = [
        _UNSTABLE if r["unstable"] else _FASTER if r["ratio"] >= 1 else _SLOWER for r in rows
    ]
    places, whiskers = range(len(rows)), np.abs(ends - values)
    axes.barh(places, values - 1, left=1, color=colours, xerr=whiskers, ecolor="#444")
    labels = [", ".join([_short(r["program"]), *(_short(r[k], 20) for k in varied)]) for r in rows]
    axes.set_yticks(places, labels)
    figures = [
        f"{r['ratio']:.2f} ({_short(r['baseline'], 16)}){', unstable' * r['unstable']}"
        for r in rows
    ]
    axes.secondary_yaxis("right").set_yticks(places, figures)
    axes.axvline(1, color="#444", linewidth=0.8)
    axes.set(
        ylim=(len(rows) - 0.4, -0.6), xlim=(min(1, ends.min()) / 1.2, max(1, ends.max()) * 1.2)
    )
    axes.grid(False, axis="y")
    yield _finish_figure(axes)


def _series_over_shape(data: ReportData) -> _Panels:
    """Groups the speeds of sweep points, of their baselines and of other winners into panels."""
    panels: _Panels = defaultdict(lambda: defaultdict(list))
    rows = [row for row in data.points if row["gflops"] and not row["unstable"]]
    for row in rows:
        operations = row["gflops"] * row["latency"]
        series = panels[row["program"].partition(":")[0], row["machine"]]
        dtype = f", {row['options']['dtype']}" if "dtype" in row["options"] else ""
        series[row["schedule"] + dtype].append((operations, row["gflops"]))
        if row["schedule"] in ("tuned", "predicted"):
            for name, times in row["baselines"].items():
                series[name + dtype].append((operations, operations / times["latency"]))
    swept = {(row["key"], row["machine"]) for row in rows}
    for tuning in data.tunings:
        program = tuning.program
        if tuning.winner and tuning.gflops and (program["key"], tuning.machine) not in swept:
            dots = panels[program["name"], tuning.machine][f"best trial, {program['dtype']}"]
            dots.append((program["operations"] / 1e9, tuning.gflops))
    return panels


def shapes(data: ReportData) -> Iterator[Figure]:
    """Draws speed against problem size, in one figure for each program name on each machine."""
    panels = sorted(_series_over_shape(data).items(), key=lambda p: -sum(map(len, p[1].values())))
    for (name, machine), series in panels[:MAX_PANELS]:
        title = f"{name} on {machine}"
        axes = _axes("Millions of operations in a call", "GFLOP/s", 3.2, title, "x")
        for marker, (label, dots) in zip("os^vD<>ph*", series.items(), strict=False):
            x, y = np.array(sorted(dots)[:: math.ceil(len(dots) / 200)]).T
            axes.plot(
                x * 1e3, y, marker=marker, markersize=4, linewidth=0.6, label=label, gid="named"
            )
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        yield _finish_figure(axes)


def _series_over_sizes(tuning: TuningHistory, data: ReportData) -> dict[str, list[_SizeDot]]:
    """Returns the speeds that tuning measured, and those of a sweep's points and baselines."""
    series = defaultdict[str, list[_SizeDot]](list)
    series["as tuning measured it"] = [(at, n, n / t / 1e9) for at, n, t in tuning.curve]
    names = list(tuning.curve[0][0])
    for row in data.points:
        is_own = (row["key"], row["machine"]) == (tuning.program["key"], tuning.machine)
        if is_own and row["gflops"] and not row["unstable"]:
            at, count = {k: row["options"][k] for k in names}, row["gflops"] * row["latency"] * 1e9
            baselines = row["baselines"] if row["schedule"] == "tuned" else {}
            for name, own in {f"{row['schedule']}, in a sweep": row, **baselines}.items():
                series[name].append((at, count, count / own["latency"] / 1e9))
    return series


def sizes(data: ReportData) -> Iterator[Figure]:
    """Draws the speed of each kernel for a range across that range, beside any baselines."""
    for tuning in [tuning for tuning in data.tunings if tuning.curve][-MAX_PANELS:]:
        name, *others = tuning.curve[0][0]
        title, label = f"{tuning.label} on {tuning.machine}", _short(name)
        axes = _axes("Operations in a call" if others else label, "GFLOP/s", 3.2, title, "x")
        series = _series_over_sizes(tuning, data).items()
        for marker, (label, dots) in zip("os^vD<>ph*", series, strict=False):
            x, y = np.array(sorted((n if others else at[name], speed) for at, n, speed in dots)).T
            axes.plot(x, y, marker=marker, markersize=4, linewidth=0.6, label=label, gid="named")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        yield _finish_figure(axes)


def progress(data: ReportData) -> Iterator[Figure]:
    """Draws the best speed so far against the time spent on tuning."""
    if tunings := _most_tuned(data.tunings, MAX_LINES):
        axes = _axes("Seconds of tuning", "Speed ÷ the best trial's")
        for tuning in tunings:
            best = tuning.improvements[-1][1]
            x, latencies = np.array([*tuning.improvements, (tuning.seconds, best)]).T
            axes.step(
                x, best / latencies, where="post", marker=".", label=tuning.label, gid="named"
            )
        axes.set(xlim=(0, None), ylim=(0, 1.04))
        yield _finish_figure(axes)


def predictions(data: ReportData) -> Iterator[Figure]:
    """Draws each trial's measured latency against the cost model's estimate."""
    tunings = _most_tuned([t for t in data.tunings if len(t.predictions) > 1], MAX_LINES)
    if not tunings:
        return
    axes = _axes("Predicted time ÷ the best measured", "Measured time ÷ the best", 4.2, logs="xy")
    for tuning in tunings:
        estimates, latencies = np.array(tuning.predictions).T
        scaled, best = estimates * np.median(latencies / estimates), latencies.min()
        stride = math.ceil(len(latencies) * len(tunings) / MAX_DOTS)
        dots = scaled[::stride] / best, latencies[::stride] / best
        axes.scatter(*dots, 14, alpha=0.65, linewidths=0, label=tuning.label, gid="named")
    axes.axline((1, 1), (2, 2), color="#444", linewidth=0.8)
    yield _finish_figure(axes)


def rooflines(data: ReportData) -> Iterator[Figure]:
    """Draws each winner's speed against its arithmetic intensity, under its machine's limits."""
    machines = defaultdict(list)
    for tuning in data.tunings:
        if tuning.winner and tuning.gflops and tuning.program["bytes"]:
            machines[tuning.machine].append(tuning)
    for machine, tunings in sorted(machines.items(), key=lambda m: -len(m[1]))[:MAX_PANELS]:
        axes = _axes("Operations for each byte of the arguments", "GFLOP/s", 3.8, machine, "xy")
        series = defaultdict(list)
        for tuning in tunings[:: math.ceil(len(tunings) / 500)]:
            intensity = tuning.program["operations"] / tuning.program["bytes"]
            series[tuning.program["name"]].append((intensity, tuning.gflops))
        dots = np.concatenate(list(series.values()))
        x = np.geomspace(min(dots[:, 0].min() / 2, 0.1), max(dots[:, 0].max() * 2, 100), 200)
        roofs = {"the best seen": (dots[:, 1].max(), (dots[:, 1] / dots[:, 0]).max())}
        if roofline := data.rooflines.get(machine):
            ends = {"cache": roofline.bandwidths[0], "memory": roofline.bandwidths[-1]}
            types = sorted({tuning.program["dtype"] for tuning in tunings}, key=roofline.peak)
            roofs = {
                f"{dtype} from {place}": (roofline.peak(dtype) / 1e9, rate / 1e9)
                for dtype in {roofline.peak(dtype): dtype for dtype in types}.values()
                for place, rate in ends.items()
            }
        for n, (label, (peak, rate)) in enumerate(roofs.items()):
            style: dict[str, Any] = {
                "color": str(0.15 + n // 2 * 0.25),
                "linestyle": ("--", "-")[n % 2],
            }
            axes.plot(x, np.minimum(peak, rate * x), linewidth=1, label=label, gid="named", **style)
        for n, (name, own) in enumerate(series.items()):
            x, y = np.array(own).T
            axes.scatter(x, y, 22, label=name, gid="named" if n < MAX_LINES else None)
        yield _finish_figure(axes)


def failures(data: ReportData) -> Iterator[Figure]:
    """Draws the number of failed trials with each status."""
    counts: Counter[str] = sum((tuning.statuses for tuning in data.tunings), Counter())
    if counts:
        classes = ["compile", "crash", "timeout", "wrong"]
        axes = _axes(f"Failed trials, of {counts.total():,}", "", 1.8)
        values = [counts[name] for name in classes]
        axes.bar_label(axes.barh(classes, values, color=_SLOWER), padding=4)
        axes.set(xlim=(0, 1.1 * max(*values, 1)), ylim=(3.6, -0.6))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(False, axis="y")
        yield _finish_figure(axes)

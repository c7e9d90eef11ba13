"""The report's figures. Each function gives none at all if there is nothing to draw."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from .findings import Findings, Tuning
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
MOST_BARS, MOST_LINES, MOST_DOTS, MOST_PANELS = 80, 10, 2000, 6
_LONGEST_LABEL = 56
_FASTER, _SLOWER = "#1f77b4", "#d95f02"


def _short(text: str, most: int = _LONGEST_LABEL) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _axes(x: str, y: str, height: float = 3.8, title: str = "", logs: str = "") -> Any:
    axes = Figure((9.5, height)).add_subplot()
    axes.set(xlabel=x, ylabel=y)
    axes.set_title(_short(title, 110), loc="left", fontsize=9)
    for name in logs:
        axes.set(**{f"{name}scale": "log"})
        axis = getattr(axes, f"{name}axis")
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())
    return axes


def _finished(axes: Any) -> Figure:
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            low, high = axis.get_view_interval()
            steps = range(1, 10) if high < 5 * low else (1, 2, 5) if high < 2000 * low else (1,)
            axis.set_major_locator(LogLocator(subs=list(steps)))
    if drawn := [a for a in (*axes.lines, *axes.collections) if a.get_gid() == "named"]:
        # Given explicitly, since a label that starts with an underscore would be left out.
        labels = [_short(artist.get_label(), 44) for artist in drawn]
        axes.legend(drawn, labels, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
        for artist in drawn:
            artist.set_gid(None)
    axes.figure.set_layout_engine("constrained")
    return axes.figure


def _largest(tunings: Sequence[Tuning], count: int) -> list[Tuning]:
    timed = [tuning for tuning in tunings if tuning.winner]
    return sorted(timed, key=lambda tuning: -tuning.statuses.total())[:count]


def ratios(findings: Findings) -> Iterator[Figure]:
    rows = [row for row in findings.points if row["ratio"]]
    if len(rows) > MOST_BARS:
        rows.sort(key=lambda row: -row["ratio"])
        rows = rows[: MOST_BARS // 2] + rows[-MOST_BARS // 2 :]
    if not rows:
        return
    varied = [key for key in ("target", "schedule") if len({row[key] for row in rows}) > 1]
    axes = _axes("Speed ÷ the fastest baseline's", "", 0.9 + 0.24 * len(rows))
    values = np.array([row["ratio"] for row in rows])
    spreads = np.array([[r["latency"] / r["high"], r["latency"] / r["low"]] for r in rows]).T
    colours = [_FASTER if value >= 1 else _SLOWER for value in values]
    whiskers = np.abs(values * spreads - values)
    bars = axes.barh(range(len(rows)), values, color=colours, xerr=whiskers, ecolor="#444")
    axes.bar_label(
        bars, [f"{r['ratio']:.2f} ({_short(r['baseline'], 16)})" for r in rows], padding=4
    )
    labels = [", ".join([_short(r["program"]), *(_short(r[k], 20) for k in varied)]) for r in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.axvline(1, color="#444", linewidth=0.8)
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlim=(0, 1.22 * max(1, (values + whiskers[1]).max())))
    axes.grid(False, axis="y")
    yield _finished(axes)


def _series_over_shape(findings: Findings) -> dict[tuple[str, str], dict[str, list[Any]]]:
    """For each kind of program on each machine, each contender's operations and GFLOP/s."""
    panels: dict[tuple[str, str], dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    rows = [row for row in findings.points if row["gflops"]]
    for row in rows:
        operations = row["gflops"] * row["latency"]
        series = panels[row["program"].partition(":")[0], row["machine"]]
        dtype = f", {row['options']['dtype']}" if "dtype" in row["options"] else ""
        series[row["schedule"] + dtype].append((operations, row["gflops"]))
        for name, times in (
            row["baselines"].items() if row["schedule"] in ("tuned", "predicted") else ()
        ):
            series[name + dtype].append((operations, operations / times["latency"]))
    swept = {(row["key"], row["machine"]) for row in rows}
    for tuning in findings.tunings:
        program = tuning.program
        if tuning.winner and tuning.gflops and (program["key"], tuning.machine) not in swept:
            dots = panels[program["name"], tuning.machine][f"best trial, {program['dtype']}"]
            dots.append((program["operations"] / 1e9, tuning.gflops))
    return panels


def shapes(findings: Findings) -> Iterator[Figure]:
    panels = sorted(
        _series_over_shape(findings).items(), key=lambda p: -sum(map(len, p[1].values()))
    )
    for (name, machine), series in panels[:MOST_PANELS]:
        axes = _axes(
            "Millions of operations in a call", "GFLOP/s", 3.2, f"{name} on {machine}", "x"
        )
        for marker, (label, dots) in zip("os^vD<>ph*", series.items(), strict=False):
            x, y = np.array(sorted(dots)[:: math.ceil(len(dots) / 200)]).T
            axes.plot(
                x * 1e3, y, marker=marker, markersize=4, linewidth=0.6, label=label, gid="named"
            )
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        yield _finished(axes)


def progress(findings: Findings) -> Iterator[Figure]:
    if tunings := _largest(findings.tunings, MOST_LINES):
        axes = _axes("Seconds of tuning", "Speed ÷ the best trial's")
        for tuning in tunings:
            seconds, latencies = np.array(
                [*tuning.records, (tuning.seconds, tuning.records[-1][1])]
            ).T
            axes.step(
                seconds,
                latencies[-1] / latencies,
                where="post",
                marker=".",
                label=tuning.label,
                gid="named",
            )
        axes.set(xlim=(0, None), ylim=(0, 1.04))
        yield _finished(axes)


def predictions(findings: Findings) -> Iterator[Figure]:
    tunings = _largest([t for t in findings.tunings if len(t.predictions) > 1], MOST_LINES)
    if not tunings:
        return
    axes = _axes("Predicted time ÷ the best measured", "Measured time ÷ the best", 4.2, logs="xy")
    for tuning in tunings:
        estimates, latencies = np.array(tuning.predictions).T
        scaled, best = estimates * np.median(latencies / estimates), latencies.min()
        every = math.ceil(len(latencies) * len(tunings) / MOST_DOTS)
        dots = scaled[::every] / best, latencies[::every] / best
        axes.scatter(*dots, 14, alpha=0.65, linewidths=0, label=tuning.label, gid="named")
    axes.axline((1, 1), (2, 2), color="#444", linewidth=0.8)
    yield _finished(axes)


def rooflines(findings: Findings) -> Iterator[Figure]:
    machines = defaultdict(list)
    for tuning in findings.tunings:
        if tuning.winner and tuning.gflops:
            machines[tuning.machine].append(tuning)
    for machine, tunings in sorted(machines.items(), key=lambda entry: -len(entry[1]))[
        :MOST_PANELS
    ]:
        axes = _axes("Operations for each byte of the arguments", "GFLOP/s", 3.8, machine, "xy")
        series = defaultdict(list)
        for t in tunings[:: math.ceil(len(tunings) / 500)]:
            series[t.program["name"]].append(
                (t.program["operations"] / t.program["bytes"], t.gflops)
            )
        dots = np.concatenate(list(series.values()))
        x = np.geomspace(min(dots[:, 0].min() / 2, 0.1), max(dots[:, 0].max() * 2, 100), 200)
        roofs = {"the best seen": (dots[:, 1].max(), (dots[:, 1] / dots[:, 0]).max())}
        if roofline := findings.rooflines.get(machine):
            ends = {"cache": roofline.bandwidths[0], "memory": roofline.bandwidths[-1]}
            types = sorted({tuning.program["dtype"] for tuning in tunings}, key=roofline.peak)
            roofs = {
                f"{dtype} from {place}": (roofline.peak(dtype) / 1e9, rate / 1e9)
                for dtype in {roofline.peak(dtype): dtype for dtype in types}.values()
                for place, rate in ends.items()
            }
        for n, (label, (peak, rate)) in enumerate(roofs.items()):
            style = {"color": str(0.15 + n // 2 * 0.25), "linestyle": ("--", "-")[n % 2]}
            axes.plot(x, np.minimum(peak, rate * x), linewidth=1, label=label, gid="named", **style)
        for n, (name, own) in enumerate(series.items()):
            axes.scatter(*np.array(own).T, 22, label=name, gid="named" if n < MOST_LINES else None)
        yield _finished(axes)


def failures(findings: Findings) -> Iterator[Figure]:
    counts: Counter[str] = sum((tuning.statuses for tuning in findings.tunings), Counter())
    if counts:
        classes = ["compile", "crash", "timeout", "wrong"]
        axes = _axes(f"Failed trials, of {counts.total():,}", "", 1.8)
        values = [counts[name] for name in classes]
        axes.bar_label(axes.barh(classes, values, color=_SLOWER), padding=4)
        axes.set(xlim=(0, 1.1 * max(*values, 1)), ylim=(3.6, -0.6))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(False, axis="y")
        yield _finished(axes)

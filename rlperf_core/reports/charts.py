"""Charts as SVG. Lines differ by marker and dash, so they read without colour."""

import io
from itertools import cycle

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from rlperf_core.document import Chart

_LOOKS = (
    ("#0b5cad", "o", "-"),
    ("#b4480b", "s", "--"),
    ("#1b7a43", "^", "-."),
    ("#6b3fa0", "D", ":"),
    ("#222222", "v", "-"),
    ("#a3195b", "x", "--"),
    ("#5c6b00", "P", "-."),
)
_STYLE = {
    "font.size": 10,
    "svg.fonttype": "none",
    "svg.hashsalt": "rlperf",
    "text.parse_math": False,
}


def _short(value: float, _position: object) -> str:
    size, suffix = (1e6, "M") if abs(value) >= 1e6 else (1e3, "k") if abs(value) >= 1e3 else (1, "")
    return f"{value / size:.4g}{suffix}"


def svg(chart: Chart) -> str:
    with rc_context(_STYLE):  # type: ignore[arg-type, unused-ignore]
        figure = Figure(figsize=(4.6, 3.3))
        axes = figure.add_axes((0.18, 0.15, 0.79, 0.82))
        looks = cycle(_LOOKS)
        for line in chart.lines:
            colour, marker, dash = ("#888888", "", ":") if line.is_guide else next(looks)
            spans = zip(line.y, line.spans, strict=False)
            errors = [*zip(*((abs(y - a), abs(b - y)) for y, (a, b) in spans), strict=True)] or None
            axes.errorbar(
                line.x, line.y, errors, label=line.label, color=colour, linestyle=dash,
                marker=marker if len(line.x) <= 40 else "", markersize=4, capsize=3, linewidth=1.4,
            )  # fmt: skip
        for at, mark in enumerate(chart.marks):
            label = None if at else "change point"
            axes.axvline(mark, color="#555555", linestyle="--", linewidth=1, label=label)
        if chart.doubling:
            axes.set_xscale("log", base=2)
            axes.set_xticks(sorted({x for line in chart.lines for x in line.x}))
            axes.xaxis.set_minor_locator(NullLocator())
        else:
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.xaxis.set_major_formatter(FuncFormatter(_short))
        axes.yaxis.set_major_formatter(FuncFormatter(_short))
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
        low, high = axes.get_ylim()
        axes.set_ylim(min(0, low), high + 0.05 * abs(high))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#dddddd", linewidth=0.6)
        if len(chart.lines) > 1 or chart.marks:
            axes.legend(fontsize=8, frameon=False, handlelength=3)
        drawn = io.StringIO()
        figure.savefig(drawn, format="svg", metadata={"Date": None})
    return drawn.getvalue()

"""Plots as SVG whose words stay text, in a size that a phone can show."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from kgtrain.core.terminal import for_terminal

COLOURS = (
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00",
    "#56b4e9", "#7b3294", "#8c564b", "#b5b500", "#222222",
)  # fmt: skip
GREY = "#999999"
_STYLE: Any = {
    "svg.fonttype": "none", "svg.hashsalt": "kgtrain", "text.parse_math": False, "font.size": 9,
    "axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25,
    "axes.axisbelow": True,
}  # fmt: skip
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
_WIDTH, _HEIGHT = 4.2, 2.8
_MOST_POINTS, _MARKED, _LABEL_LENGTH = 500, 40, 26


class Line(NamedTuple):
    name: str
    colour: str
    points: Sequence[tuple[float, float]]
    errors: Sequence[float] | None = None
    style: str = "solid"


class Plot(NamedTuple):
    """The page sets the legend, since only it can wrap a long name."""

    title: str
    svg: Markup
    legend: list[tuple[str, str, str]]  # name, colour and style of line


def curves(
    title: str, x: str, lines: Sequence[Line], is_log: bool = False, ticks: Sequence[str] = ()
) -> list[Plot]:
    """One plot, or none if there is nothing to draw."""

    def draw(axes: Axes) -> None:
        for line in lines:
            places = np.linspace(0, len(line.points) - 1, min(len(line.points), _MOST_POINTS))
            kept, marker = places.astype(int), "o" * (len(line.points) <= _MARKED)
            errors = None if line.errors is None else np.array(line.errors)[kept]
            look: Any = {"color": line.colour, "ls": line.style, "marker": marker}
            xs, ys = np.array(line.points)[kept].T
            axes.errorbar(xs, ys, errors, elinewidth=0.7, ms=3, lw=1.3, **look)
        axes.set_xlabel(x)
        if ticks:
            axes.set_xticks(range(len(ticks)), ticks, rotation=30, ha="right")
        elif all(float(at).is_integer() for line in lines for at, _ in line.points):
            axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        if is_log and any(y > 0 for line in lines for _, y in line.points):
            axes.set_yscale("log", base=2)
            axes.yaxis.set_major_locator(LogLocator(2, numticks=8))
            axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{y:.3g}"))
            axes.yaxis.set_minor_formatter(NullFormatter())
            low, high = axes.get_ylim()
            axes.set_ylim(min(low, high / 4), max(high, 1.1))

    lines = [line for line in lines if line.points]
    legend = [(line.name, line.colour, line.style) for line in lines]
    return [Plot(title, _drawn(draw), legend)] if lines else []


def stacks(title: str, x: str, rows: Mapping[str, Mapping[str, float]]) -> Plot:
    """A bar for each row, of its parts end to end."""
    parts = [*dict.fromkeys(part for row in rows.values() for part in row)]
    colours = [*COLOURS[: len(parts) - 1], GREY]

    def draw(axes: Axes) -> None:
        left = np.zeros(len(rows))
        for part, colour in zip(parts, colours, strict=True):
            widths = [row.get(part, 0) for row in rows.values()]
            axes.barh(range(len(rows)), widths, left=left, color=colour)
            left += widths
        axes.set_yticks(range(len(rows)), [*map(_label, rows)])
        axes.set(xlabel=x, ylim=(len(rows) - 0.4, -0.6))

    legend = [(part, colour, "solid") for part, colour in zip(parts, colours, strict=True)]
    return Plot(title, _drawn(draw, 0.8 + 0.25 * len(rows)), legend)


def dots(title: str, x: str, names: Sequence[str], lines: Sequence[Line]) -> Plot:
    """A row for each name. A line's points are (row, value)."""

    def draw(axes: Axes) -> None:
        for line in reversed(lines):
            rows, values = np.transpose(line.points)
            marker = {"solid": "o", "dashed": "x", "dotted": "+"}[line.style]
            axes.plot(values, rows, marker, color=line.colour, ms=5, clip_on=False)
        axes.set_yticks(range(len(names)), [*map(_label, names)], fontsize=8)
        axes.set(xlabel=x, xlim=(0, 1), ylim=(len(names) - 0.5, -0.5))

    marks = {"solid": "●", "dashed": "\N{MULTIPLICATION SIGN}", "dotted": "+"}
    legend = [(line.name, line.colour, marks[line.style]) for line in lines]
    return Plot(title, _drawn(draw, 0.8 + 0.2 * len(names)), legend)


def _drawn(draw: Callable[[Axes], None], height: float = _HEIGHT) -> Markup:
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()  # a user's own may ask for TeX
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw them
        figure, out = Figure((_WIDTH, height), layout="constrained"), io.StringIO()
        draw(figure.add_subplot())
        figure.savefig(out, format="svg", metadata=_NO_METADATA)
    return Markup(out.getvalue()[out.getvalue().index("<svg") :])


def _label(text: str) -> str:
    text = for_terminal(text)
    return text if len(text) <= _LABEL_LENGTH else "…" + text[1 - _LABEL_LENGTH :]

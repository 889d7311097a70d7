"""The shared matplotlib style, and line charts that either matplotlib or the page's chart.js can render.

Figures depend on neither pyplot's global state nor the user's matplotlibrc.
"""

import contextlib
import dataclasses
import math
import textwrap
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Literal

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cmapss_jax.errors import escape_control_characters

# The colorblind-safe palette of Okabe and Ito.
BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
RED = "#d55e00"
PINK = "#cc79a7"
SKY = "#56b4e9"
GRAY = "#555555"
PALETTE = (BLUE, ORANGE, GREEN, RED, PINK, SKY, GRAY)

_EPOCH = np.datetime64("1970-01-01")
_EXPORT_PREFIXES = ("savefig.", "pdf.", "pgf.", "ps.", "svg.")
_LINE_FORMATS = {"line": "-", "dashes": "--", "dots": ".", "stems": "."}
_MIN_Y_LEVEL_COUNT = 1000  # serialized values keep at least this resolution over the y range
_MIN_RELATIVE_Y_RANGE = 1e-3  # so that the rounding error of a constant sensor is not plotted as a trend

type AxisMarker = tuple[float, str]  # x coordinate, label


@contextlib.contextmanager
def use_default_style() -> Generator[None]:
    """Applies matplotlib's default rcParams, as a context manager or a decorator. Figures must be built under it.

    The rcParams of file export, such as `savefig.dpi` and `pdf.fonttype`, are kept for the caller's own `savefig`.
    """
    export_params = {key: matplotlib.rcParams[key] for key in matplotlib.rcParams if key.startswith(_EXPORT_PREFIXES)}
    with matplotlib.style.context("default"), matplotlib.rc_context(export_params):
        yield


class StyledFigure(Figure):
    """A figure that renders under `use_default_style`, since ticks, fonts and layout read rcParams at draw time."""

    @use_default_style()
    def draw(self, renderer: RendererBase) -> None:
        """Renders the figure."""
        super().draw(renderer)

    @use_default_style()
    def savefig(self, *args: Any, **kwargs: Any) -> None:
        """Saves the figure, with the arguments of `Figure.savefig`."""
        super().savefig(*args, **kwargs)


def format_label(label: object, width: int = 24, line_count: int = 3) -> str:
    """Wraps user-supplied text to about `line_count` lines of `width` characters, eliding its middle if needed."""
    text, max_length = escape_control_characters(label), width * line_count
    if len(text) > max_length:
        half_length = (max_length - 1) // 2
        text = f"{text[:half_length]}…{text[-half_length:]}"
    # matplotlib would parse text between dollar signs as mathtext.
    return "\n".join(textwrap.wrap(text, width)).replace("$", r"\$")


def format_unique_labels(names: Sequence[str], width: int = 26) -> list[str]:
    """Formats a one-line label for each name, and numbers them all if elision makes two equal."""
    labels = [format_label(name, width, line_count=1) for name in names]
    if len(set(labels)) == len(labels):
        return labels
    return [f"{label} ({number})" for number, label in enumerate(labels, 1)]


def set_title(figure: Figure, title: str) -> None:
    """Sets the left-aligned title of the whole figure."""
    figure.suptitle(title, x=0.01, ha="left", fontsize=11, fontweight="bold")


def style_axes(axes: Axes, x_label: str, y_label: str, title: str = "") -> Axes:
    """Sets the labels, color cycle and spines of `axes`, and returns it."""
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.set_prop_cycle(color=PALETTE)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def make_figure(
    title: str, x_label: str, y_label: str, caption: str, size: tuple[float, float] = (5, 3.5)
) -> tuple[Figure, Axes]:
    """Creates a figure with one subplot. `caption` is stored as the figure's label."""
    figure = StyledFigure(size, layout="constrained", label=caption)
    set_title(figure, title)
    return figure, style_axes(figure.subplots(), x_label, y_label)


def make_figure_grid(
    title: str, caption: str, names: Sequence[str], column_count: int = 5
) -> tuple[Figure, list[Axes]]:
    """Creates a figure with a small subplot for each of `names`."""
    column_count = min(column_count, len(names))
    row_count = math.ceil(len(names) / column_count)
    figure = StyledFigure((max(5, 2.1 * column_count), 0.8 + 1.6 * row_count), layout="constrained", label=caption)
    set_title(figure, title)
    for index, name in enumerate(names):
        axes = style_axes(figure.add_subplot(row_count, column_count, index + 1), "", "")
        axes.set_title(format_label(name), fontsize=9)
        axes.tick_params(labelsize=8)
        axes.ticklabel_format(useOffset=False, scilimits=(-5, 12))
        axes.locator_params(nbins=4)
    return figure, figure.axes


def make_integer_locator() -> MaxNLocator:
    """Creates a tick locator for an axis of counts."""
    return MaxNLocator(6, integer=True, steps=[1, 2, 5, 10])


def set_date_axis(axes: Axes, min_tick_count: int = 3, max_tick_count: int | None = 7) -> None:
    """Labels the x axis with concise dates. `max_tick_count=None` selects matplotlib's limits."""
    locator = AutoDateLocator(minticks=min_tick_count, maxticks=max_tick_count)
    axes.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))


def add_legend(axes: Axes) -> None:
    """Adds a legend below `axes`, where it hides no data."""
    label_count = len(axes.get_legend_handles_labels()[1])
    axes.figure.legend(loc="outside lower center", ncols=min(label_count, 3), frameon=False, fontsize=9)


@dataclasses.dataclass(frozen=True)
class SeriesSpec:
    """The label and appearance of one line, scatter or band."""

    label: str
    kind: Literal["line", "dashes", "dots", "stems", "band"]
    color: str


@dataclasses.dataclass(frozen=True)
class ChartSpec:
    """The part of a chart that does not depend on its data, which a page stores once for all units."""

    title: str
    caption: str
    x_label: str
    y_label: str
    y_includes: tuple[float, ...] = ()  # values that the y range must contain
    series: tuple[SeriesSpec, ...] = ()


@dataclasses.dataclass(frozen=True)
class Chart:
    """A `ChartSpec` with the data of one unit."""

    spec: ChartSpec
    x: np.ndarray  # [point_count]
    values: list[np.ndarray]  # per series: [1, point_count], or [2, point_count] for a band; NaN is a gap
    x_marker: AxisMarker | None
    origin_date: np.datetime64 | None = None  # if given, `x` is days since then, and its ticks are dates


def make_chart(
    spec: ChartSpec, x: np.ndarray, values: Mapping[SeriesSpec, np.ndarray], x_marker: AxisMarker | None = None
) -> Chart:
    """Creates a chart of the series in `values` that have a finite value."""
    nonempty = {series: np.atleast_2d(y) for series, y in values.items() if np.isfinite(y).any()}
    return Chart(dataclasses.replace(spec, series=tuple(nonempty)), x, list(nonempty.values()), x_marker)


def serialize_chart(chart: Chart, spec_indices: dict[ChartSpec, int]) -> dict[str, object]:
    """Converts `chart` to the JSON that chart.js reads, and adds its spec to `spec_indices` if it is new."""
    y = np.append(np.concatenate(chart.values), chart.spec.y_includes)
    y = y[np.isfinite(y)]
    y_range = max(np.ptp(y), _MIN_RELATIVE_Y_RANGE * np.abs(y).max()) or 1.0
    decimals = math.ceil(math.log10(_MIN_Y_LEVEL_COUNT / y_range))
    return {
        "spec": spec_indices.setdefault(chart.spec, len(spec_indices)),
        "x": _round_for_json(chart.x, 4),
        "values": [[_round_for_json(row, decimals) for row in series_values] for series_values in chart.values],
        "x_marker": chart.x_marker,
        "origin_day": None if chart.origin_date is None else (chart.origin_date - _EPOCH) / np.timedelta64(1, "D"),
    }


def _round_for_json(values: np.ndarray, decimals: int) -> list[float | None]:
    rounded = values.astype(float).round(decimals).tolist()
    return [int(value) if value.is_integer() else value if math.isfinite(value) else None for value in rounded]


def plot_charts(title: str, charts: Sequence[Chart]) -> Figure:
    """Plots `charts` as one figure with two columns."""
    row_count = max(math.ceil(len(charts) / 2), 1)
    figure = StyledFigure((10, 0.4 + 3 * row_count), layout="constrained")
    set_title(figure, format_label(title, width=100))
    for index, chart in enumerate(charts):
        _plot_chart(figure.add_subplot(row_count, 2, index + 1), chart)
    return figure


def _plot_chart(axes: Axes, chart: Chart) -> None:
    spec, x_offset = chart.spec, 0.0
    if chart.origin_date is not None:
        x_offset = float(date2num(chart.origin_date))
        set_date_axis(axes)
    x = chart.x + x_offset
    style_axes(axes, spec.x_label, spec.y_label, format_label(spec.title, width=50))
    for series, values in zip(spec.series, chart.values):
        if series.kind == "band":
            axes.fill_between(x, *values, color=series.color, alpha=0.2, linewidth=0, label=series.label)
        else:
            axes.plot(x, values[0], _LINE_FORMATS[series.kind], color=series.color, label=series.label, clip_on=False)
        if series.kind == "stems":
            axes.vlines(x, 0, values[0], color=series.color)
    if chart.x_marker:
        axes.axvline(chart.x_marker[0] + x_offset, color="black", linestyle=":", linewidth=1, label=chart.x_marker[1])
    # The x axis spans the whole record, so that trailing missing readings appear as a gap.
    axes.update_datalim([(x[0], 0), (x[-1], 0)], updatey=False)
    axes.autoscale_view()
    if spec.y_includes:
        axes.set_ylim(min(spec.y_includes), max(*spec.y_includes, axes.get_ylim()[1]))
    axes.legend(fontsize=9)

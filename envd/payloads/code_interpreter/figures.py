"""A matplotlib figure as a result: a PNG, and the data of the common kinds of chart."""

# ruff: noqa: B905 (`strict` needs Python 3.10)
from __future__ import annotations

import re
from io import BytesIO
from typing import Any

from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.dates import DateLocator, num2date
from matplotlib.patches import Wedge


def png(figure: Any) -> bytes:
    image = BytesIO()
    figure.savefig(image, format="png", bbox_inches="tight")
    return image.getvalue()


def chart(figure: Any) -> dict[str, Any]:
    charts = [_chart(axes) for axes in figure.axes]
    whole = {"type": "superchart", "title": figure._suptitle and figure._suptitle.get_text(), "elements": charts}
    return charts[0] if len(charts) == 1 else whole


def _chart(axes: Any) -> dict[str, Any]:
    chart: dict[str, Any] = {"type": "unknown", "title": axes.get_title() or None, "elements": []}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        label = axis.get_label_text()
        unit = re.search(r"[(\[]([^()\[\]]+)[)\]]\s*$", label)
        chart[f"{name}_label"], chart[f"{name}_unit"] = label or None, unit and unit[1]
        chart[f"{name}_ticks"], chart[f"{name}_scale"] = _values(axis, axis.get_ticklocs()), _scale(axis)
        chart[f"{name}_tick_labels"] = [text.get_text() for text in axis.get_ticklabels()]
    wedges = [patch for patch in axes.patches if isinstance(patch, Wedge)]
    bars = [container for container in axes.containers if isinstance(container, BarContainer)]
    dots: list[Any] = [(each, each.get_offsets()) for each in axes.collections if isinstance(each, PathCollection)]
    lines = [(line, line.get_xydata()) for line in axes.lines]
    if wedges:
        slices = [{"label": w.get_label(), "angle": abs(w.theta2 - w.theta1), "radius": w.r} for w in wedges]
        chart.update(type="pie", elements=slices)
    elif bars:
        chart.update(type="bar", elements=[bar for n, group in enumerate(bars) for bar in _bars(axes, group, n)])
    elif boxes := _boxes(axes):
        chart.update(type="box_and_whisker", elements=boxes)
    elif dots or lines:
        series = [
            {
                "label": _label(artist, n),
                "points": list(zip(_values(axes.xaxis, xy[:, 0]), _values(axes.yaxis, xy[:, 1]))),
            }
            for n, (artist, xy) in enumerate(dots or lines)
        ]
        chart.update(type="scatter" if dots else "line", elements=series)
    return chart


def _bars(axes: Any, group: Any, number: int) -> list[dict[str, Any]]:
    horizontal = group.orientation == "horizontal"
    axis = axes.yaxis if horizontal else axes.xaxis
    ticks = [(position, text.get_text()) for position, text in zip(axis.get_ticklocs(), axis.get_ticklabels())]
    bars = []
    for bar, value in zip(group, group.datavalues):
        middle = bar.get_y() + bar.get_height() / 2 if horizontal else bar.get_x() + bar.get_width() / 2
        # Grouped bars stand beside their tick, and a histogram's have none.
        near = [text for position, text in ticks if abs(position - middle) < 0.5] if len(ticks) == len(group) else []
        bars.append({"label": near[0] if near else f"{middle:g}", "group": _label(group, number), "value": value})
    return bars


def _boxes(axes: Any) -> list[dict[str, Any]]:
    """A box plot leaves only lines behind. For each box: its outline, two whiskers, two caps, median and outliers."""
    lines = list(axes.lines)
    boxes: list[dict[str, Any]] = []
    step = 6 if axes.patches else 7  # A filled box is a patch.
    for start in range(0, len(lines), step):
        parts = [line.get_xydata() for line in lines[start + step - 6 : start + step]]
        if len(parts) < 6 or any(len(part) != 2 for part in parts[:5]) or lines[start + step - 1].get_ls() != "None":
            return []
        along = int(parts[0][0, 0] == parts[0][1, 0])
        (first, least), (third, most), _, _, (median, _), outliers = (part[:, along] for part in parts)
        label = (axes.xaxis if along else axes.yaxis).get_ticklabels()[len(boxes)].get_text()
        quartiles = {"first_quartile": first, "median": median, "third_quartile": third}
        boxes.append({"label": label, "min": least, **quartiles, "max": most, "outliers": outliers})
    return boxes


def _label(artist: Any, number: int) -> str:
    label = str(artist.get_label())
    return f"Group {number}" if label.startswith("_") else label


def _scale(axis: Any) -> str:
    if isinstance(axis.get_major_locator(), DateLocator):
        return "datetime"
    return "categorical" if type(axis.get_major_locator()).__name__ == "StrCategoryLocator" else str(axis.get_scale())


def _values(axis: Any, numbers: Any) -> list[Any]:
    if _scale(axis) != "datetime":
        return list(numbers)
    return [num2date(number).isoformat() for number in numbers]  # type: ignore[no-untyped-call]

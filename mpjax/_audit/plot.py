"""Drawing each module's magnitudes against the limits of fp16 and bf16, and its blame."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp

from mpjax._audit.findings import Row
from mpjax._text import percent, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

    from mpjax._audit.report import Report

_MOST_LABELS = 30


def draw(report: Report, ax: Axes | None) -> Figure | SubFigure:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Report.plot needs matplotlib: pip install matplotlib") from error
    rows = [row for row in report.rows if row.largest]
    if ax is None:
        height = 2.2 + 0.2 * min(len(rows), _MOST_LABELS)
        figure = pyplot.figure(figsize=(12, height), layout="constrained")
        ax, side = figure.subplots(ncols=2, width_ratios=(3, 1))
    else:
        side = ax.inset_axes((1.03, 0, 0.35, 1))
    fp16, bf16 = jnp.finfo(jnp.float16), jnp.finfo(jnp.bfloat16)
    least, normal, most = map(float, (fp16.smallest_subnormal, fp16.smallest_normal, fp16.max))
    smallest, largest = [row.smallest for row in rows], [row.largest for row in rows]
    left, right = min([least, *smallest]) / 10, max([most, *largest]) * 10
    lowest, highest = float(bf16.smallest_normal), float(bf16.max)
    ax.axvspan(lowest, highest, color="#fdf3dc", label="bf16: 1e-38 to 3e38")
    ax.axvspan(normal, most, color="#cfe5f3", label="fp16: 6e-5 to 65504")
    ax.axvspan(least, normal, color="#e8f2f9", label="fp16, with fewer digits")
    colours = [
        "#d62728" if r.headroom < 1 else "#1f5f8b" if r.half_share else "#777777" for r in rows
    ]
    places, width = range(len(rows)), 2.5 if len(rows) <= _MOST_LABELS else 1.0
    ax.hlines(places, smallest, largest, colors=colours, linewidth=width)
    ax.scatter([row.typical for row in rows], places, c=colours, s=9 * width, zorder=3)
    labelled = _labelled(rows)
    names = [printable(rows[n].name) for n in labelled]
    ax.set_yticks(labelled, names, fontsize=8, parse_math=False)
    for label, place in zip(ax.get_yticklabels(), labelled, strict=True):
        label.set_color(colours[place])
    ax.set(xscale="log", xlim=(max(left, 1e-16), right), ylim=(len(rows), -1))
    ax.set_xlabel(
        "magnitude: smallest, typical (dot) and largest; red overflows, grey is not in half"
    )
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, fontsize=8)
    if any(row.error_share for row in rows):
        _draw_blame(report, rows, colours, side)
    else:
        side.remove()
    return ax.figure


def _draw_blame(report: Report, rows: Sequence[Row], colours: Sequence[str], ax: Axes) -> None:
    ax.barh(range(len(rows)), [100 * (row.error_share or 0) for row in rows], color=colours)
    error = report.gradient_error if report.blamed == "gradient" else report.output_error
    ax.set(ylim=(len(rows), -1), yticks=[], xlabel="share of that error, %")
    ax.set_title(f"The {report.blamed}s are off by {percent(error or 0)}", fontsize=9)


def _labelled(rows: Sequence[Row]) -> list[int]:
    """The rows to name: worst first, as far as the names do not collide."""
    spacing = 0.6 * len(rows) / _MOST_LABELS
    concerns = [(min(row.headroom, 8), -(row.error_share or 0)) for row in rows]
    chosen: list[int] = []
    for place in sorted(range(len(rows)), key=concerns.__getitem__):
        if all(abs(place - other) > spacing for other in chosen):
            chosen.append(place)
    return sorted(chosen[:_MOST_LABELS])

"""A report as text and as HTML.

Drawing each module's magnitudes against the limits of fp16 and bf16, and its blame.
"""

from __future__ import annotations

import collections
import html
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp

from mpjax._src.audit.sites import UNCOUNTED, Row
from mpjax._src.util import text as text_lib
from mpjax._src.util.text import percent, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

    from mpjax._src.audit.report import Report

_FROM_SHAPES = ("module", "dtype", "FLOPs", "half")
_FROM_VALUES = ("blame", "largest", "headroom", "underflow", "rounding")


def as_text(report: Report, most: int | None) -> str:
    cells = _table(report, most)
    table = [text_lib.table(cells, "<<" + ">" * (len(cells[0]) - 3) + "<")] if report.rows else []
    parts = _head(report), _notes(report, most)
    head, notes = ("\n".join(map(printable, lines)) for lines in parts)
    return "\n\n".join([head, *table, notes]).strip()


def as_html(report: Report, most: int | None) -> str:
    def row(tag: str, texts: Sequence[str]) -> str:
        style = ' style="color:#d62728;font-weight:bold"' if "OVERFLOWS" in texts[-1] else ""
        return f"<tr{style}>" + "".join(f"<{tag}>{html.escape(t)}</{tag}>" for t in texts) + "</tr>"

    verdict, summary = map(html.escape, _head(report))
    columns, *cells = _table(report, most)
    table = row("th", columns) + "".join(row("td", texts) for texts in cells)
    notes = html.escape("\n".join(_notes(report, most)))
    return (
        f"<p><strong>{verdict}</strong></p><p>{summary}</p><table>{table}</table>"
        f'<pre style="white-space:pre-wrap">{notes}</pre>'
    )


def _head(report: Report) -> list[str]:
    is_partial = any(reason.endswith(UNCOUNTED) for row in report.rows for reason in row.reasons)
    which = "the matmul FLOPs that can be counted" if is_partial else "matmul FLOPs"
    summary = f"{report.half_share:.1%} of {which} run in half precision"
    summary += f" or less, and {report.float8_share:.1%} in fp8." if report.float8_share else "."
    if is_partial:
        summary += " Others run in fp32."
    if report.overflows:
        summary += f" {len(report.overflows)} of {len(report.rows)} places overflow."
    elif report.has_values:
        summary += " Nothing overflows."
    if report.underflows[1]:
        summary += " {:,} of {:,} quantised values underflow.".format(*report.underflows)
    return [report.verdict, summary]


def _table(report: Report, most: int | None) -> list[Sequence[str]]:
    columns = (*_FROM_SHAPES, *_FROM_VALUES) if report.has_values else _FROM_SHAPES
    shown = sorted(report.rows, key=_concern)[:most]
    return [(*columns, ""), *([*_cells(row)[: len(columns)], _remarks(row)] for row in shown)]


def _concern(row: Row) -> tuple[int, float]:
    """Overflows and near misses, much blame, heavy underflow, matmuls left in fp32, the rest."""
    share = row.error_share or 0
    if row.headroom < 8:
        return 0, row.headroom
    if share > 0.1:
        return 1, -share
    if row.underflow_share > 0.25:
        return 2, -row.underflow_share
    is_wide = row.reasons and row.half_share < 1
    return (3, -row.flops * (1 - row.half_share)) if is_wide else (4, -share)


def _cells(row: Row) -> list[str]:
    return [
        row.name,
        row.dtype,
        f"{row.flops:.2g}",
        f"{row.half_share:.0%}",
        "" if row.error_share is None else f"{row.error_share:.1%}",
        f"{row.largest:.3g}",
        f"{row.headroom:.3g}x" if row.headroom < 1e6 else "ample",
        f"{row.underflow_share:.1%}",
        f"{row.rounding_error:.1e}" if row.rounding_error else "0",
    ]


def _remarks(row: Row) -> str:
    return "; ".join(("OVERFLOWS", *row.reasons) if row.headroom < 1 else row.reasons)


def _notes(report: Report, most: int | None) -> Iterator[str]:
    if most is not None and (hidden := len(report.rows) - most) > 0:
        yield f"{hidden} more rows: print(report.table(max_rows=None))"
    if shares := [row.error_share for row in report.rows if row.error_share is not None]:
        note = f"Blame is the share of the {report.blamed}s' error."
        rest = f"Casts and stored values outside these rows cause {1 - sum(shares):.0%}."
        yield f"{note} {rest}" if sum(shares) < 0.99 else note
    if report.differentiated:
        yield f"The gradients are those of {report.differentiated}."
    elif report.has_values and report.output_error is not None:
        yield "Gradients were not checked. For that, return a scalar loss, alone or first."
    yield from _on_behaviour(report, most)
    yield from _on_passes(report, most)
    if report.loss_scales and any("float16" in row.dtype.split("+") for row in report.rows):
        yield _on_loss_scales(*report.loss_scales)
    if report.suggested_rules:
        rules = [f"    {key!r}: {policy!r}," for key, policy in report.suggested_rules.items()]
        yield from ["Give with_policy these rules:", "rules={"]
        yield from [*_capped(rules, most, "suggested_rules"), "}"]
    unsaid = [line for line in report.advice if not report.verdict.endswith(line)]
    yield from _capped(unsaid, most, "advice")


def _on_behaviour(report: Report, most: int | None) -> Iterator[str]:
    if (first := report.first_non_finite) and not any(str(first) in x for x in report.advice):
        yield str(first)
    loops = [
        f"The loop at {loop.line} takes {loop.turns:,} turns, and {loop.turns_in_float32:,} in "
        "fp32."
        for loop in report.loops
        if not loop.is_far_longer  # those have advice
    ]
    choices = [
        f"{percent(each.changed_share)} of the {each.total:,} {each.operation} choices in "
        f"{each.name} differ from fp32's."
        for each in sorted(report.choices, key=lambda each: -each.changed_share)
    ]
    yield from [*_capped(loops, most, "loops"), *_capped(choices, most, "choices")]


def _on_passes(report: Report, most: int | None) -> Iterator[str]:
    if report.attention:
        declined = [f"    {name}: {reason}" for name, reason in report.attention if reason]
        total = len(report.attention)
        yield f"Attention is fused in {total - len(declined)} of {total} places."
        forms = collections.Counter((x.form, x.devices) for x in report.attention if x.form)
        for (form, devices), count in forms.items():
            where = f", on {', '.join(devices)}" if devices else ""
            yield f"    {count} with the form '{form}'{where}"
        yield from _capped(declined, most, "attention")
    for _, reason, places in (each for each in report.passes if each.name == "loss"):
        how = f"is not fused, since {reason}" if reason else "is fused"
        yield from _capped([f"The loss after {place} {how}." for place in places], most, "layers")
    if report.saved_bytes:
        ours, plain = map(_in_units, report.saved_bytes)
        yield f"The backward pass keeps {ours}, and {plain} without the policy."
    for name, reason, places in report.passes if most is None or not report.has_values else ():
        where = f"{places[0]} and {len(places) - 1} more" if len(places) > 1 else places[0]
        outcome = f"declined at {where}: {reason}" if reason else f"ran at {where}"
        yield f"Pass {name}: {outcome}."


def _on_loss_scales(low: float, high: float) -> str:
    lowest, highest = (f"2**{round(math.log2(scale))}" for scale in (low, high))
    if low <= high:
        return f"Loss scales from {lowest} to {highest} fit the gradients."
    return (
        f"No loss scale fits all gradients: some overflow above {highest}, and others lose digits "
        f"below {lowest}. Use bfloat16, or jax.grad, which gives each matmul its own scale."
    )


def _in_units(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.4g} {['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}"


def _capped(lines: list[str], most: int | None, field: str) -> list[str]:
    if most is None or len(lines) <= most:
        return lines
    return [*lines[:most], f"    ... and {len(lines) - most} more in report.{field}"]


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

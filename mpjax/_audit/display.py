"""A report as text and as HTML."""

from __future__ import annotations

import collections
import html
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from mpjax import _text
from mpjax._audit.findings import Row
from mpjax._audit.sites import UNCOUNTED
from mpjax._text import percent

if TYPE_CHECKING:
    from mpjax._audit.report import Report

_FROM_SHAPES = ("module", "dtype", "FLOPs", "half")
_FROM_VALUES = ("blame", "largest", "headroom", "underflow", "rounding")


def as_text(report: Report, most: int | None) -> str:
    cells = _table(report, most)
    table = [_text.table(cells, "<<" + ">" * (len(cells[0]) - 3) + "<")] if report.rows else []
    parts = _head(report), _notes(report, most)
    head, notes = ("\n".join(map(_text.printable, lines)) for lines in parts)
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

"""Drawing each module's range of magnitudes against the limits of fp16 and bf16."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from mpjax._audit.findings import Row
from mpjax._text import printable

_MOST_LABELS = 30


def draw(rows: Sequence[Row], ax: Any) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Report.plot needs matplotlib: pip install matplotlib") from error
    rows = [row for row in rows if row.largest]
    if ax is None:
        height = 2.2 + 0.2 * min(len(rows), _MOST_LABELS)
        _, ax = pyplot.subplots(figsize=(10, height), layout="constrained")
    fp16, bf16 = jnp.finfo(jnp.float16), jnp.finfo(jnp.bfloat16)
    least, normal, most = map(float, (fp16.smallest_subnormal, fp16.smallest_normal, fp16.max))
    left = min([least, *(row.smallest for row in rows)]) / 10
    right = max([most, *(row.largest for row in rows)]) * 10
    ax.axvspan(
        float(bf16.smallest_normal), float(bf16.max), color="#fdf3dc", label="bf16: 1e-38 to 3e38"
    )
    ax.axvspan(normal, most, color="#cfe5f3", label="fp16: 6e-5 to 65504")
    ax.axvspan(least, normal, color="#e8f2f9", label="fp16, with fewer digits")
    colours = [
        "#d62728" if r.headroom < 1 else "#1f5f8b" if r.half_share else "#777777" for r in rows
    ]
    places, width = range(len(rows)), 2.5 if len(rows) <= _MOST_LABELS else 1.0
    ax.hlines(
        places,
        [r.smallest for r in rows],
        [r.largest for r in rows],
        colors=colours,
        linewidth=width,
    )
    ax.scatter([row.typical for row in rows], places, c=colours, s=9 * width, zorder=3)
    labelled = _labelled(rows)
    ax.set_yticks(
        labelled, [printable(rows[n].name) for n in labelled], fontsize=8, parse_math=False
    )
    for label, place in zip(ax.get_yticklabels(), labelled, strict=True):
        label.set_color(colours[place])
    ax.set(xscale="log", xlim=(max(left, 1e-16), right), ylim=(len(rows), -1))
    ax.set_xlabel(
        "magnitude: smallest, typical (dot) and largest; red overflows, grey is not in half"
    )
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, fontsize=8)
    return ax.figure


def _labelled(rows: Sequence[Row]) -> list[int]:
    """The rows to name: worst first, as far as the names do not collide."""
    spacing = 0.6 * len(rows) / _MOST_LABELS
    chosen: list[int] = []
    for place in sorted(range(len(rows)), key=lambda n: rows[n].headroom):
        if all(abs(place - other) > spacing for other in chosen):
            chosen.append(place)
    return sorted(chosen[:_MOST_LABELS])

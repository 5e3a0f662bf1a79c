"""Formats users' names and figures for a terminal."""

import math
from collections.abc import Sequence


def printable(text: str) -> str:
    """Spells out control characters, so that a module's name cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def percent(share: float) -> str:
    """Formats a share as a percentage with at least two digits, however small it is."""
    if not math.isfinite(share):
        return "infinity"
    decimals = max(1 - math.floor(math.log10(100 * share)), 0) if share else 0
    return f"{share:,.{decimals}%}"


def table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """Pads cells into columns. `alignments` has a `<` or `>` for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, alignments, widths, strict=True)).rstrip()
        for row in cells
    )

"""Showing users' names in a terminal."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Spells out control characters, so that a module's name cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """Columns padded to one width. `alignments` has a `<` or `>` for each."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, alignments, widths, strict=True)).rstrip()
        for row in cells
    )

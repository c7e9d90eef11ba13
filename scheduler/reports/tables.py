"""Formatting text for the terminal."""

from collections.abc import Sequence


def printable(text: object) -> str:
    """Returns the text with spaces for control characters, which could manipulate a terminal."""
    return "".join(c if c.isprintable() else " " for c in str(text))


def aligned(rows: Sequence[Sequence[object]]) -> str:
    """Returns the rows as lines, in left-aligned columns."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

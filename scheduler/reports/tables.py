"""Text in columns."""

from collections.abc import Sequence


def printable(text: object) -> str:
    """One line, in which a user's name cannot steer the terminal."""
    return "".join(c if c.isprintable() else " " for c in str(text))


def aligned(rows: Sequence[Sequence[object]]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

"""Text for terminals and logs."""

from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that it can neither forge a line nor steer a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Columns that line up. None leaves its cell empty."""
    lines = [list(header), *(["" if cell is None else printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

"""The data source's reports, as a table of numbers that are small enough to be summed in 32-bit floats."""

from lighthouse_client.training.data.source import DataSource, Reports

_BITS = 18
_SHIFTS = (0, _BITS, 2 * _BITS)


def encode(source: DataSource | None, rank: int | None, size: int) -> list[float]:
    """A row for each member that the step was dealt to. This member fills in its own, if it has a `rank`."""
    if source is None:
        return []
    row = [1, *(value >> shift & (2**_BITS - 1) for value in source._report() for shift in _SHIFTS)]
    table = [0.0] * (size * len(row))
    if rank is not None:
        table[rank * len(row) : (rank + 1) * len(row)] = row
    return table


def decode(table: list[float], size: int) -> Reports:
    width = len(table) // size
    rows = [table[start : start + width] for start in range(0, len(table), width or 1)]
    return [_values(row[1:]) if row[0] else None for row in rows]


def _values(parts: list[float]) -> list[int]:
    starts = range(0, len(parts), len(_SHIFTS))
    return [sum(int(parts[start + index]) << shift for index, shift in enumerate(_SHIFTS)) for start in starts]

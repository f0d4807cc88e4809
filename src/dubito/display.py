"""Text for a person to read: scores, aligned tables, and names made safe for a terminal."""

from collections import Counter
from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a column name cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Rows of cells as indented lines whose columns line up."""
    cells = [[printable(cell.replace("\n", " ")) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)) for row in cells)
    return "\n".join(f"  {line.rstrip()}" for line in lines)


def column_table(columns: Sequence[tuple[str, str, str]], most: int | None = None) -> str:
    """Name, kind and remark. Of more than `most`, plain numbers are the first to be left out."""
    if most is None or len(columns) <= most:
        return aligned(columns)
    shown = set(sorted(columns, key=lambda column: column[1] == "number")[:most])
    rest = Counter(column[1] for column in columns if column not in shown)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in rest.items())
    table = aligned([column for column in columns if column in shown])
    return f"{table}\n  and more ({counts}), which `dubito show` lists"


def format_score(value: float, digits: int = 4) -> str:
    """So many significant digits, or all the digits before the point where there are more."""
    is_long = 10 ** (digits - 1) <= abs(value) < 1e15
    return f"{value:,.0f}" if is_long or value == 0 else f"{value:#.{digits}g}"

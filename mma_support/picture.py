"""Where an atom's operands lie in its threads' registers, as data and as a picture."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mma_support.table import Atom

Owners = dict[tuple[int, int], tuple[int, int]]  # (row, column) -> (thread, which of its values)

_WIDTH, _HEIGHT, _TITLE = 34, 15, 24


def _spread(rows: int, columns: int, run: int) -> Owners:
    """A warp holds 16 rows in two halves. Four threads share a row, and take `run` neighbouring elements in turn."""
    halves = min(rows, 16) // 8
    return {
        (row, column): (
            row // 16 * 32 + row % 8 * 4 + column // run % 4,
            column % run + run * (row // 8 % 2 + halves * (column // (4 * run))),
        )
        for row in range(rows)
        for column in range(columns)
    }


def owners(atom: "Atom", n: int) -> dict[str, Owners]:
    """The layouts of A (m × k), B (n × k) and C (m × n). Hopper's B is always in shared memory, and has none."""
    run = 32 // atom.a.bits
    b = {"B": _spread(n, atom.k, run)} if atom.family == "warp" else {}
    return {"A": _spread(atom.m, atom.k, run), **b, "C": _spread(atom.m, n, 2)}


def draw(atom: "Atom", n: int) -> str:
    """An SVG document with a cell for each element, which reads thread:value."""
    titles = {"A": f"A, m x k, {atom.a.name}", "B": f"B, n x k, {atom.b.name}", "C": "C, m x n, F32"}
    parts, left, top, right = [], 0, 0, 0
    for name, cells in owners(atom, n).items():
        rows, columns = (last + 1 for last in max(cells))
        if name == "C":
            left, top = right + _WIDTH, 0
        parts.append(f'<text x="{left + 2}" y="{top + 17}" font-size="13">{titles[name]} (thread:value)</text>')
        for (row, column), (thread, value) in cells.items():
            x, y = left + column * _WIDTH, top + _TITLE + row * _HEIGHT
            colour = f"hsl({thread % 8 * 45},70%,85%)"
            parts.append(f'<rect x="{x}" y="{y}" width="{_WIDTH - 1}" height="{_HEIGHT - 1}" fill="{colour}"/>')
            parts.append(f'<text x="{x + 1}" y="{y + 11}">{thread}:{value}</text>')
        top, right = top + _TITLE + rows * _HEIGHT, left + columns * _WIDTH
    height = atom.m * _HEIGHT + _TITLE + (n * _HEIGHT + _TITLE if atom.family == "warp" else 0)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {right} {height}" width="{right}" '
        f'font-family="monospace" font-size="9"><rect width="100%" height="100%" fill="white"/>{"".join(parts)}</svg>'
    )

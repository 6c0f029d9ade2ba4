"""Benchmarks write their figures straight into the manual."""

from pathlib import Path


def write_row(page: Path, table: str, name: str, cells: list[str]) -> None:
    """Puts a row into the table that follows the comment `<!-- table -->`, in place of one of the same name."""
    before, marker, rest = page.read_text().partition(f"<!-- {table} -->\n\n")
    body, _, after = rest.partition("\n\n")
    rows = {line.split("|")[1].strip(): line for line in body.splitlines()}
    rows[name] = f"| {' | '.join([name, *cells])} |"
    page.write_text(before + marker + "\n".join(rows.values()) + "\n" + (after and f"\n{after}"))
    print(rows[name], flush=True)

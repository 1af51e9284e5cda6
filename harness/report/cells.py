"""A table as plain text, independent of any markup."""

import math
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Cell:
    text: str
    # Follows the text in brackets, and is never bold.
    remark: str = ""
    # Footnote symbols.
    mark: str = ""
    # The numbers behind the text: `value` ± `spread`.
    value: float = math.nan
    spread: float = math.nan
    # Only cells of tier 0 compete for bold. On the page, higher tiers sort after lower ones.
    tier: float = 0
    bold: bool = False

    def render(self, escape: Callable[[str], str], bold_template: str) -> str:
        """The cell in some markup. `bold_template` contains one %s."""
        text = bold_template % escape(self.text) if self.bold else escape(self.text)
        return text + escape(self.mark) + (f" ({escape(self.remark)})" if self.remark else "")

    def __str__(self) -> str:
        return self.render(str, "%s")


@dataclass(frozen=True)
class Column:
    heading: str
    cells: list[Cell]
    numeric: bool = True
    # For the page's glossary.
    description: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    notes: list[str]
    # Identifies the table in LaTeX labels and file names. By default the title does.
    name: str = ""
    # The indices of the rows that begin a new group.
    group_starts: Container[int] = ()
    # Each row's overview label, by which the page highlights it.
    row_labels: Sequence[str] = ()

    @classmethod
    def from_rows(
        cls,
        title: str,
        headings: Sequence[str],
        rows: Sequence[Sequence[str]],
        notes: Sequence[str] = (),
        numeric: Container[str] = (),
    ) -> "Table":
        """A table of text. The columns whose headings are in `numeric` are right-aligned."""
        columns = [
            Column(heading, [Cell(row[index]) for row in rows], heading in numeric)
            for index, heading in enumerate(headings)
        ]
        return cls(title, columns, list(notes))

    def to_frame(self) -> "pd.DataFrame":
        """A column with numbers gives them unrounded, then its spreads. Other columns give text."""
        import pandas as pd

        data: dict[str, list[object]] = {}
        for column in self.columns:
            if all(math.isnan(cell.value) for cell in column.cells):
                data[column.heading] = list(map(str, column.cells))
                continue
            data[column.heading] = [cell.value for cell in column.cells]
            if not all(math.isnan(cell.spread) for cell in column.cells):
                data[f"{column.heading} ±"] = [cell.spread for cell in column.cells]
        return pd.DataFrame(data)


def to_single_line(text: str) -> str:
    """Replaces line breaks and control codes, which would corrupt a table or a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def make_slugs(names: Iterable[str]) -> list[str]:
    """Distinct identifiers that are valid as file names, LaTeX labels and URL fragments."""
    counts: Counter[str] = Counter()
    slugs = []
    for name in names:
        slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[:80].strip("-") or "unnamed"
        counts[slug] += 1
        slugs.append(slug if counts[slug] == 1 else f"{slug}--{counts[slug]}")
    return slugs

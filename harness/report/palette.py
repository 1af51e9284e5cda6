"""The style and the index of each row, which are the same in all figures of a report."""

from collections.abc import Iterable

from harness.report.rows import Row
from harness.report.style import LineStyle, assign_styles
from harness.report.summary import Section, sort_rows


class Palette:
    def __init__(self, sections: list[Section]) -> None:
        rows = sort_rows(row for section in sections for row in section.rows)
        # Methods with a role come first, so that adding a plugin never changes their markers.
        by_priority = sorted(rows, key=lambda r: (not r.representative.roles, r.override_count))
        self._styles = assign_styles((row.method, row.overview_label) for row in by_priority)
        labels = dict.fromkeys(row.overview_label for row in rows)
        self.indices = {label: index for index, label in enumerate(labels)}

    def get_style(self, row: Row) -> LineStyle:
        return self._styles[row.overview_label]

    def get_gid(self, rows: Iterable[Row]) -> str:
        """The id of the artists that show `rows`, by which the page highlights them."""
        return "row-" + "_".join(str(self.indices[row.overview_label]) for row in rows)

"""Tables as Markdown, aligned so that they also read well in a terminal."""

import html
import re

from rich.cells import cell_len

from harness.report.cells import Column, Table, to_single_line

# An underscore inside a word marks nothing, so `batch_size` is left as it is typed.
_MARKUP = re.compile(r"[\\`*|\[\]~$#]|(?<![^\W_])_|_(?![^\W_])")


def to_markdown(tables: list[Table]) -> str:
    return "\n".join(map(_render_table, tables))


def _render_table(table: Table) -> str:
    rows = zip(*map(_align_column, table.columns), strict=True)
    lines = [
        f"## {_escape(table.title)}",
        "",
        *(f"| {' | '.join(row)} |" for row in rows),
        "",
        *(f"- {_escape(note)}" for note in table.notes),
    ]
    return "\n".join(lines) + "\n"


def _align_column(column: Column) -> list[str]:
    texts = [_escape(column.heading), *(cell.render(_escape, "**%s**") for cell in column.cells)]
    width = max(2, *map(cell_len, texts))  # the rule needs a hyphen beside its colon
    paddings = [" " * (width - cell_len(text)) for text in texts]
    heading, *cells = (
        padding + text if column.numeric else text + padding
        for padding, text in zip(paddings, texts, strict=True)
    )
    return [heading, "-" * (width - 1) + (":" if column.numeric else "-"), *cells]


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", html.escape(to_single_line(text), quote=False))

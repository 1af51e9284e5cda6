"""Tables as LaTeX floats that need only the booktabs package.

`longtable` cannot be used on a two-column page, so a long table continues in further floats.
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import batched
from textwrap import wrap

from harness.report.cells import Column, Table, make_slugs, to_single_line

_MAX_LINES, _MAX_COLUMNS = 47, 16
# In characters: the width of a wrapped column of text, of a page's column, and of a page.
_TEXT_WIDTH, _COLUMN_WIDTH, _PAGE_WIDTH = 36, 50, 80

# TeX measures the table, and takes the largest font size at which it fits the line. Without
# graphicx, a table that is too wide even then extends equally into both margins.
_FIT_TO_LINE = r"""\sbox0{\tablebody}
\ifdim\wd0>\linewidth\sbox0{\scriptsize\setlength{\tabcolsep}{2pt}\tablebody}\fi
\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\box0}}%
\else\sbox0{\tiny\setlength{\tabcolsep}{1.5pt}\tablebody}\fi\fi
\makebox[\linewidth]{\usebox0}\par\smallskip\raggedright"""

_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        # At the start of a row, these would be read as options of the line break before them.
        **{character: "{" + character + "}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "–": "--",
        "−": "$-$",
        "×": r"$\times$",
        "≤": r"$\le$",
        "≥": r"$\ge$",
        "†": r"$^\dagger$",
        "‡": r"$^\ddagger$",
        "§": r"$^\S$",
    }
)


def to_latex(tables: list[Table]) -> str:
    header = "% Needs \\usepackage{booktabs}. With graphicx, a table of any width fits the page.\n"
    labels = make_slugs(table.name or table.title for table in tables)
    return header + "\n".join(map(_render_table, tables, labels))


def _render_table(table: Table, label: str) -> str:
    first, *others = table.columns
    parts = [
        ([first, *columns], rows)
        for columns in list(batched(others, _MAX_COLUMNS)) or [()]
        for rows in _paginate([first, *columns])
    ]
    # A float cannot break across pages, so notes that would overfill it follow as running text.
    notes = "\n".join(map(_escape_prose, table.notes))
    notes_fit = _count_lines(*parts[-1]) + len(notes) / _PAGE_WIDTH <= _MAX_LINES
    blocks = []
    for index, (columns, rows) in enumerate(parts):
        caption = rf"\caption{{{_escape(table.title)}{' (continued)' * bool(index)}}}"
        caption += rf"\label{{tab:{label}{f':{index + 1}' * bool(index)}}}"
        footer = notes * (notes_fit and index == len(parts) - 1)
        blocks.append(_render_float(table, columns, rows, caption, footer))
    if notes and not notes_fit:
        opening = rf"{{\footnotesize\raggedright Notes to Table~\ref{{tab:{label}}}."
        blocks[-1] += f"\n{opening}\n{notes}\n\\par}}\n"
    # LaTeX can defer only a limited number of floats.
    return "\\clearpage\n".join("\n".join(group) for group in batched(blocks, 8))


def _paginate(columns: list[Column]) -> Iterator[Sequence[int]]:
    """The row indices of each float."""
    rows: list[int] = []
    line_count = 0
    for row in range(len(columns[0].cells)):
        height = _count_lines(columns, [row])
        if rows and line_count + height > _MAX_LINES:
            yield rows
            rows, line_count = [], 0
        rows.append(row)
        line_count += height
    yield rows


def _count_lines(columns: list[Column], rows: Sequence[int]) -> int:
    lengths = (max(len(str(column.cells[row])) for column in columns) for row in rows)
    return sum(math.ceil(length / _TEXT_WIDTH) for length in lengths)


def _render_float(
    table: Table, columns: list[Column], rows: Sequence[int], caption: str, footer: str
) -> str:
    widths = [max((len(str(column.cells[row])) for row in rows), default=0) for column in columns]
    headings = [_wrap_heading(*pair) for pair in zip(columns, widths, strict=True)]
    width = sum(max(w, *map(len, lines)) + 1 for w, lines in zip(widths, headings, strict=True))
    environment = "table" if width <= _COLUMN_WIDTH else "table*"
    alignments = ["r" if column.numeric else "l" for column in columns]
    heading = " & ".join(map(_stack_lines, headings, alignments))
    body = []
    for row in rows:
        cells = [column.cells[row].render(_escape_prose, r"\textbf{%s}") for column in columns]
        cells = [
            rf"\parbox[t]{{{_TEXT_WIDTH // 2}em}}{{\raggedright {text}\strut}}"
            if len(str(column.cells[row])) > _TEXT_WIDTH
            else text
            for column, text in zip(columns, cells, strict=True)
        ]
        body += [r"\midrule"] * (row == rows[0] or row in table.group_starts)
        body.append(" & ".join(cells) + r" \\")
    lines = [
        rf"\begin{{{environment}}}[tp]",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        caption,
        rf"\def\tablebody{{\begin{{tabular}}{{@{{}}{''.join(alignments)}@{{}}}}",
        r"\toprule",
        heading + r" \\",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        _FIT_TO_LINE,
        footer,
        rf"\end{{{environment}}}",
    ]
    return "\n".join(filter(None, lines)) + "\n"


def _wrap_heading(column: Column, cell_width: int) -> list[str]:
    width = max(min(cell_width, _TEXT_WIDTH), 6, len(column.heading) // 3)
    return wrap(column.heading, width, break_long_words=False) or [""]


def _stack_lines(lines: list[str], alignment: str) -> str:
    text = r"\\".join(map(_escape, lines))
    if len(lines) == 1:
        return text
    return rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}{text}\end{{tabular}}"


def _escape_prose(text: str) -> str:
    """Allows a line break inside a long word, such as a path in an error message."""
    parts = re.sub(r"\S{16}(?=\S{8})", r"\g<0>\n", to_single_line(text)).split("\n")
    return r"\allowbreak{}".join(map(_escape, parts))


def _escape(text: str) -> str:
    # TeX would join two hyphens into a dash.
    parts = re.split(r"(?<=-)(?=-)", to_single_line(text))
    return "{}".join(part.translate(_ESCAPES) for part in parts)

"""Writes the report's HTML page, and a file for each of its tables and figures."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from harness.csv_text import to_csv
from harness.report.advice import Advice
from harness.report.cells import Table, make_slugs
from harness.report.figures import (
    build_combined_figures,
    build_figure,
    build_sweep_figure,
    render_svg,
    render_swatch,
)
from harness.report.frame import build_summary_frame
from harness.report.latex import to_latex
from harness.report.layout import build_layer_table, build_overview_table, build_section_tables
from harness.report.outputs import DOWNLOADS, FIGURES, SWEEP_PREFIX, ReportWriter
from harness.report.palette import Palette
from harness.report.panels import PANEL_KINDS, limit_rows
from harness.report.ranking import build_differences_table
from harness.report.style import render_figure
from harness.report.summary import Section, group_by, pool_sections
from harness.report.sweeps import find_sweeps
from harness.report.titles import get_dataset_name, get_short_titles, get_titles
from harness.report.verdicts import FAILED, Audit

_MAX_MESSAGE_LENGTH = 1000
_FORMAT_NAMES = {"tex": "LaTeX", "csv": "CSV", "pdf": "PDF", "png": "PNG"}

# The variables of one part of the template.
type Context = dict[str, Any]


@dataclass(frozen=True)
class PageWriter:
    sections: list[Section]
    advice: list[Advice]
    audit: Audit
    palette: Palette
    # The keys of COLUMNS that the user selected, if any.
    columns: Sequence[str]
    writer: ReportWriter

    def write_page(self) -> None:
        sections = self.sections
        tables = build_section_tables(sections, self.columns)
        rows = [row for section in sections for row in section.rows]
        environment = Environment(
            loader=PackageLoader("harness.report"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        page = environment.get_template("report.html").render(
            datasets=list(dict.fromkeys(map(get_dataset_name, sections))),
            run_count=sum(len(row.records) for row in rows),
            graphs=list(self._write_graphs(tables)),
            overview=self._write_table(build_overview_table(sections)),
            combined_figures=self._write_combined_figures(),
            audit=self._write_table(self.audit.build_table(rows)),
            failures=self._write_table(_build_failures_table(sections)),
            glossary={c.heading: c.description for t in tables for c in t.columns if c.description},
            row_indices=self.palette.indices,
            render_swatch=lambda row: Markup(render_swatch(self.palette.get_style(row))),
            format_names=_FORMAT_NAMES,
            failed_status=FAILED,
        )
        self.writer.finish(page)

    def _write_graphs(self, tables: list[Table]) -> Iterator[Context]:
        pooled = pool_sections(self.sections)
        advice = group_by(self.advice, attrgetter("pooled.scope"))
        titled = zip(self.sections, get_short_titles(self.sections), tables, strict=True)
        machines = group_by(titled, lambda item: item[0].scope)
        for section, title, short_title in zip(
            pooled, get_titles(pooled), get_short_titles(pooled), strict=True
        ):
            differences = [
                build_differences_table(each.ranking, each.short_title)
                for each in advice[section.scope]
                if each.ranking and len(each.ranking.rows) > 1
            ]
            yield {
                "title": title,
                "short_title": short_title,
                "advice": advice[section.scope],
                "layers": self._write_table(build_layer_table(section, short_title)),
                "machines": [self._write_machine(*each) for each in machines[section.scope]],
                "differences": list(map(self._write_table, differences)),
            }

    def _write_machine(self, section: Section, title: str, table: Table) -> Context:
        links = self._write_table_files(table, to_csv(build_summary_frame([section])))
        limited = limit_rows(section)
        heading = ", ".join(filter(None, [f"Runs {section.platform[1]}", section.platform[0]]))
        return {
            "table": replace(table, title=heading, notes=[*table.notes, _list_versions(section)]),
            "links": links,
            "figure_rows": limited.rows,
            "scored_row_count": sum(row.is_scored for row in section.rows),
            "figures": [*self._write_panels(limited, title), *self._write_sweeps(section, title)],
        }

    def _write_panels(self, section: Section, title: str) -> Iterator[Context]:
        for kind in PANEL_KINDS:
            if (shown := kind.filter_rows(section)).rows:
                files = render_figure(build_figure(kind, [(shown, title)], self.palette))
                if len(self.sections) == 1:
                    self.writer.write_files(FIGURES, kind.name, files)
                # The page has one legend of the rows for all panels.
                svg = render_svg(build_figure(kind, [(shown, title)], self.palette, legend=False))
                links = self._write_download(f"{title} {kind.name}", files)
                yield {"caption": kind.caption, "svg": Markup(svg), "links": links, "wide": False}

    def _write_sweeps(self, section: Section, title: str) -> Iterator[Context]:
        for sweep in find_sweeps(section, self.audit):
            figure = build_sweep_figure(sweep, section, title, self.palette)
            stem, files = SWEEP_PREFIX + make_slugs([sweep.setting])[0], render_figure(figure)
            self.writer.write_files(FIGURES, stem, files)
            links = self._write_download(f"{title} {stem}", files)
            svg = render_svg(figure)
            yield {"caption": sweep.caption, "svg": Markup(svg), "links": links, "wide": True}

    def _write_combined_figures(self) -> dict[str, dict[str, str]]:
        if len(self.sections) == 1:  # `_write_panels` writes the same figures.
            return {}
        return {
            stem: self.writer.write_files(FIGURES, stem, render_figure(figure))
            for stem, figure in build_combined_figures(self.sections, self.palette)
        }

    def _write_table(self, table: Table | None) -> Context | None:
        if table is None:
            return None
        return {"table": table, "links": self._write_table_files(table, to_csv(table.to_frame()))}

    def _write_table_files(self, table: Table, csv: str) -> dict[str, str]:
        texts = {"tex": to_latex([table]), "csv": csv}
        files = {suffix: text.encode(errors="replace") for suffix, text in texts.items()}
        return self._write_download(table.name or table.title, files)

    def _write_download(self, name: str, files: dict[str, bytes]) -> dict[str, str]:
        return self.writer.write_files(DOWNLOADS, make_slugs([name])[0], files)


def _list_versions(section: Section) -> str:
    versions = defaultdict(set)
    for row in section.rows:
        for name, version in {pair for run in row.records for pair in run.versions.items()}:
            versions[name].add(version)
    parts = (f"{name} {' and '.join(sorted(versions[name]))}" for name in sorted(versions))
    return f"Libraries: {', '.join(parts)}."


def _build_failures_table(sections: list[Section]) -> Table | None:
    seeds = defaultdict(list)
    for section, title in zip(sections, get_short_titles(sections), strict=True):
        for row in section.rows:
            for run in (run for run in row.records if run.status in row.failures):
                message = run.message[:_MAX_MESSAGE_LENGTH]
                message += "…" * (len(run.message) > _MAX_MESSAGE_LENGTH)
                seeds[row.label, title, run.status, message].append(str(run.identity.seed))
    lines = [(*key[:3], ", ".join(failed), key[3]) for key, failed in seeds.items()]
    headings = ["Method", "Graph", "Status", "Seeds", "Reason"]
    return Table.from_rows("Why each run ended", headings, lines) if lines else None

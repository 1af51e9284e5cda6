"""The files of a report: the page, the figures for a paper, and the page's downloads."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from harness.errors import UsageError
from harness.records.atomic import write_atomically
from harness.report.panels import PANEL_KINDS

PAGE = "report.html"
FIGURES, DOWNLOADS = "figures", "report_files"
SWEEP_PREFIX = "score-and-cost-by-"

_FIGURE_STEMS = "|".join([*(kind.name for kind in PANEL_KINDS), rf"{SWEEP_PREFIX}[\w-]+"])
# Users keep their own files in figures/, so only these names are ever removed.
_GENERATED = {FIGURES: rf"({_FIGURE_STEMS})(-\d+)?\.(pdf|png)", DOWNLOADS: r".*\.(pdf|png|tex|csv)"}


class ReportWriter:
    """Writes each file atomically. `finish` writes the page, and removes outdated files."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._written: set[Path] = set()
        self._stem_counts: Counter[tuple[str, str]] = Counter()

    def write_files(
        self, subdirectory: str, stem: str, contents: Mapping[str, bytes]
    ) -> dict[str, str]:
        """Writes `contents` by suffix, numbering a repeated `stem`. Returns the relative paths."""
        self._stem_counts[subdirectory, stem] += 1
        if (count := self._stem_counts[subdirectory, stem]) > 1:
            return self.write_files(subdirectory, f"{stem}-{count}", contents)
        paths = {suffix: f"{subdirectory}/{stem}.{suffix}" for suffix in contents}
        for suffix, content in contents.items():
            self._write_file(self._directory / paths[suffix], content)
        return paths

    def finish(self, page: str) -> None:
        self._write_file(self._directory / PAGE, page.encode(errors="replace"))
        for subdirectory, pattern in _GENERATED.items():
            for path in set((self._directory / subdirectory).glob("*")) - self._written:
                if re.fullmatch(pattern, path.name):
                    path.unlink()

    def _write_file(self, path: Path, content: bytes) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
        except OSError as error:
            message = f"cannot write the report to {self._directory}: {error.strerror}"
            raise UsageError(message) from None
        self._written.add(path)

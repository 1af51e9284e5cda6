"""Rewrites table.md, table.tex and table.csv from the records in each directory given.

With no directory, it takes each one beside this file. A study's figures are rewritten too, and so
is the one figure of the comparison that the README shows.
"""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import harness

FORMATS = {"table.md": "markdown", "table.tex": "latex", "table.csv": "csv"}
README_FIGURE = "figures/accuracy-time.png"


def main(directories: list[Path], figures: bool = True) -> None:
    for directory in directories or list_committed():
        if (directory / "study.json").exists():
            harness.render_study(directory, figures)
        else:
            for name, form in FORMATS.items():
                (directory / name).write_text(
                    harness.format_table(directory, form), "utf-8", newline=""
                )
        if figures and directory.name == "comparison":
            with TemporaryDirectory() as report_directory:  # The whole report is too large to keep.
                harness.write_report(directory, report_directory)
                (directory / README_FIGURE).parent.mkdir(exist_ok=True)
                shutil.copy(Path(report_directory, README_FIGURE), directory / README_FIGURE)
        print(*(directory / name for name in FORMATS), sep="\n")


def list_committed() -> list[Path]:
    """A study whose data sets are all absent has no records."""
    here = Path(__file__).parent
    return sorted({path.parent for path in (*here.glob("*/records"), *here.glob("*/study.json"))})


if __name__ == "__main__":
    try:
        main([Path(argument) for argument in sys.argv[1:]])
    except harness.UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)

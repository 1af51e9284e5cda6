"""The commands that read stored runs."""

import sys
from contextlib import suppress
from pathlib import Path
from textwrap import fill
from typing import Annotated

import typer

from harness.errors import UsageError

Directories = Annotated[
    list[Path], typer.Argument(metavar="DIR...", help="The directories given to run --out.")
]
Datasets = Annotated[list[str] | None, typer.Option(help="Show only this data set. Repeatable.")]
Methods = Annotated[list[str] | None, typer.Option(help="Show only this method. Repeatable.")]
Target = Annotated[
    float | None,
    typer.Option(
        help="The validation score, in percent, for time to target.",
        show_default="one point under the best row",
    ),
]
Baseline = Annotated[
    str | None,
    typer.Option(metavar="METHOD", help="Add differences from this method, paired by seed."),
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        metavar="A,B,...",
        help="The columns to show, such as test_score,sampling_gap,epoch_s,train_host_mib.",
    ),
]


def table_command(
    directories: Directories,
    format: Annotated[str, typer.Option(help="markdown, latex or csv.")] = "markdown",
    dataset: Datasets = None,
    method: Methods = None,
    target: Target = None,
    baseline: Baseline = None,
    columns: Columns = None,
) -> None:
    """Print paper-style tables of the runs in DIR."""
    from harness.report import format_table

    text = format_table(
        directories,
        format,
        datasets=dataset,
        methods=method,
        target=target,
        baseline=baseline,
        columns=columns,
    )
    print_output(text)


def report_command(
    directories: Directories,
    dataset: Datasets = None,
    method: Methods = None,
    target: Target = None,
    baseline: Baseline = None,
    columns: Columns = None,
    audit: Annotated[
        Path | None,
        typer.Option(help="The directory given to audit --out.", show_default="an audit in DIR"),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="Where the page and figures go.", show_default="the first DIR"),
    ] = None,
) -> None:
    """Say which method to use, and write DIR/report.html and the figures."""
    from harness.report import write_report
    from harness.report.cells import to_single_line
    from harness.report.outputs import FIGURES, PAGE

    out = out or directories[0]
    advice = write_report(
        directories,
        out,
        datasets=dataset,
        methods=method,
        target=target,
        baseline=baseline,
        columns=columns,
        audit=audit,
    )
    lines = []
    for (title, cautions), choices in advice.groupby(["title", "cautions"], sort=False):
        lines.append(to_single_line(title))
        for choice in choices.itertuples():
            goal = choice.goal + f" on {choice.hardware}" * bool(choice.hardware)
            text = f"For {goal}: {choice.label or 'no answer'}. {choice.reason}"
            lines.append(_wrap_paragraph(to_single_line(text)))
        lines.append(_wrap_paragraph(to_single_line(cautions)) + "\n" * bool(cautions))
    lines.append(f"Wrote {out / PAGE}, and the figures in {out / FIGURES}.\n")
    print_output("\n".join(lines))


def export_command(directories: Directories, baseline: Baseline = None) -> None:
    """Print the runs in DIR as CSV, one row a run."""
    from harness.report import export, to_csv

    print_output(to_csv(export(directories, baseline=baseline)))


def print_output(text: str) -> None:
    """Writes `text` to standard output. A write error, such as a full disk, is a UsageError."""
    try:
        typer.echo(text, nl=False)
    except BrokenPipeError:
        raise  # The reader has exited, as `head` does. Typer then exits without a message.
    except OSError as error:
        # Otherwise the interpreter flushes the buffer again at exit, and prints a second error.
        with suppress(OSError):
            sys.stdout.close()
        raise UsageError(f"cannot write to standard output: {error.strerror}") from None


def _wrap_paragraph(text: str) -> str:
    return fill(text, 100, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)

"""The command `reproduce`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from harness.cli.options import (
    DataDir,
    Device,
    Retry,
    Scheduler,
    Threads,
    Timeout,
    Workers,
)
from harness.cli.report_commands import print_output


def reproduce_command(
    studies: Annotated[
        list[str] | None,
        Argument(metavar="[STUDY]...", help="A name from `list`, or a TOML file; all if none."),
    ] = None,
    out: Annotated[Path, Option(metavar="DIR", help="Studies go to DIR/STUDY.")] = Path("runs"),
    quick: Annotated[
        bool, Option("--quick", help="One short run of each row, so no verdicts.")
    ] = False,
    seeds: Annotated[int | None, Option(metavar="N", help="In place of the study's own.")] = None,
    download: Annotated[
        bool, Option("--download", help="Fetch Reddit, PPI and OGB too: several GB.")
    ] = False,
    expensive: Annotated[
        bool, Option("--expensive", help="Also run the rows that are too slow for a CPU.")
    ] = False,
    thin: Annotated[
        bool, Option("--thin", help="Keep only the new bests of the curves that no figure draws.")
    ] = False,
    device: Device = "auto",
    threads: Threads = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    timeout: Timeout = None,
    retry: Retry = False,
    data_dir: DataDir = None,
) -> None:
    """Run papers' experiments at their settings, and print our figures beside theirs."""
    options = dict(locals())
    from harness.studies.api import MARKDOWN_FILE, reproduce
    from harness.studies.judging import format_reproduction_rate

    verdicts = reproduce(options.pop("studies") or (), **options)
    texts = [
        (directory / MARKDOWN_FILE).read_text("utf-8") for directory in verdicts.attrs["folders"]
    ]
    if len(texts) > 1 and not quick and (rate := format_reproduction_rate(verdicts)):
        texts.append(f"## In all\n\n{rate}\n")
    print_output("\n".join(texts))
    if verdicts.attrs["failed"]:
        raise typer.Exit(1)

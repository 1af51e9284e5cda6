"""The command `audit`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from harness.cli.options import DataDir, Plugins
from harness.cli.report_commands import print_output


def audit_command(
    methods: Annotated[
        list[str] | None,
        Argument(metavar="[M[:key=value,...]]...", help="Those of --plugin if none, or else all."),
    ] = None,
    plugin: Plugins = None,
    dataset: Annotated[
        list[str] | None, Option(metavar="D", help="Also test the claims on this data set.")
    ] = None,
    layers: Annotated[int | None, Option(metavar="N", help="Depth; 2 by default.")] = None,
    layer: Annotated[
        list[str] | None,
        Option(metavar="L[:key=value,...]", help="One layer for every method; repeatable."),
    ] = None,
    nodes_per_step: Annotated[
        list[int] | None,
        Option(metavar="N", help="Measure each sampler at this mean work; repeatable."),
    ] = None,
    edges_per_step: Annotated[
        list[int] | None, Option(metavar="N", help="The same, in aggregated entries; repeatable.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Seed of the draws.")] = None,
    draws: Annotated[int | None, Option(metavar="N", help="Most draws for a verdict.")] = None,
    variance_draws: Annotated[
        int | None, Option(metavar="N", help="Most batches for a variance.")
    ] = None,
    false_alarm_rate: Annotated[
        float | None, Option(metavar="X", help="Chance of refuting any true claim.")
    ] = None,
    device: Annotated[
        str | None, Option(metavar="auto|cpu|cuda", help="Where methods run; cpu by default.")
    ] = None,
    workers: Annotated[int | None, Option(metavar="N", help="Processes; one a core.")] = None,
    timeout: Annotated[float | None, Option(metavar="S", help="Seconds a method may take.")] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Add the results to the tables and figure here.")
    ] = None,
    data_dir: DataDir = None,
) -> None:
    """Test whether each method's estimator is what it claims. Exit 1 if one is not."""
    options = {name: value for name, value in locals().items() if value is not None}
    from harness.audit.api import run_audit
    from harness.audit.text import format_audit

    frame = run_audit(
        datasets=options.pop("dataset", ()), plugins=options.pop("plugin", ()), **options
    )
    print_output(format_audit(frame))
    if not frame["passed"].all():
        raise typer.Exit(1)

"""The options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Option

Plugins = Annotated[
    list[Path] | None,
    Option("--plugin", metavar="FILE.py", help="A file of more methods or layers."),
]
DataDir = Annotated[
    Path | None,
    Option(metavar="DIR", help="Directory of raw data sets; the default is GNN_HARNESS_DATA."),
]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where to train.")]
Threads = Annotated[int | None, Option(metavar="N", help="CPU threads; one a core.")]
Workers = Annotated[int | None, Option(metavar="N", help="Runs at once, on this machine.")]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="A Dask scheduler whose workers do the runs.")
]
Timeout = Annotated[float | None, Option(metavar="S", help="Seconds a run may take.")]
Retry = Annotated[
    bool,
    Option(
        "--retry", help="Repeat runs that ended as OOM, timeout or diverged, or met CPU contention."
    ),
]

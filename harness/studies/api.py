"""Running studies, and writing their tables and figures."""

import os
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from harness.arguments import as_list
from harness.csv_text import to_csv
from harness.errors import UsageError
from harness.report.latex import to_latex
from harness.report.markdown import to_markdown
from harness.report.style import save_figure
from harness.studies.figures import draw_view
from harness.studies.judging import compute_verdicts
from harness.studies.storage import read_study_directory
from harness.studies.study import list_built_in_studies, read_study, study_titles
from harness.studies.tables import build_tables
from harness.studies.thinning import thin_curves

MARKDOWN_FILE = "table.md"


def reproduce(
    studies: str | Path | Iterable[str | Path] = (),
    *,
    out: str | Path = "runs",
    quick: bool = False,
    seeds: int | Iterable[int] | None = None,
    download: bool = False,
    expensive: bool = False,
    thin: bool = False,
    device: str = "auto",
    threads: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    timeout: float | None = None,
    retry: bool = False,
    data_dir: str | Path | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Runs what `out` lacks of each study, and returns one row a verdict.

    Each study's records, tables and figures go to `out`/STUDY. `attrs["folders"]` lists those.

    Args:
        studies: One or a list of: a built-in study's name, or a TOML file. By default, all.
        quick: One short run of everything but the large published graphs. It gives no verdicts.
        seeds: How many, or which, in place of the study's own.
        download: Fetch large graphs too. Without it, the rows of absent ones are "not run".
        expensive: Also run the rows that a study marks as too slow for a CPU.
        thin: Of the curves that the study does not read, keep only each new best and the end.
        device, threads, workers, scheduler, timeout, retry: As for `run`.
    """
    if quick and seeds is not None:
        raise UsageError("a quick run has one seed; leave out quick or seeds")
    parsed = [
        read_study(source) for source in dict.fromkeys(as_list(studies) or list_built_in_studies())
    ]
    if len({study.name for study in parsed}) < len(parsed):
        raise UsageError("two studies have one name, and so one directory; rename a file")
    # These load torch, which rewriting tables does not need.
    from harness.studies.graphs import GraphLoader
    from harness.studies.running import create_plan, expand_configurations
    from harness.sweep.grid import parse_seeds
    from harness.sweep.runner import RunOptions

    seed_override = None if seeds is None else parse_seeds(seeds)
    options = RunOptions(
        out=out,
        data_dir=data_dir,
        device=device,
        threads=threads,
        workers=workers,
        scheduler=scheduler,
        timeout=timeout,
        retry=retry,
        progress=progress,
    )
    hardware, loader = options.hardware, GraphLoader(data_dir, download, quick)
    expanded = [(study, expand_configurations(study)) for study in parsed]
    plans = [
        create_plan(study, points, loader, hardware, seed_override, expensive)
        for study, points in expanded
    ]
    directories, frames = [Path(out, study.name) for study in parsed], []
    for plan, directory in zip(plans, directories, strict=True):
        plan.execute(directory, options)
        if thin:
            thin_curves(directory)
        frames.append(render_study(directory))
    verdicts = pd.concat(frames, ignore_index=True)
    verdicts.attrs["folders"] = directories
    verdicts.attrs["failed"] = any(
        configuration.failure == "failed" for plan in plans for configuration in plan.specs
    )
    return verdicts


def list_studies() -> pd.DataFrame:
    return pd.DataFrame(study_titles().items(), columns=["study", "title"])


def render_study(folder: str | os.PathLike[str], figures: bool = True) -> pd.DataFrame:
    """Rewrites a study's tables and figures from its directory alone, and returns its verdicts."""
    directory = Path(folder)
    name, study, configurations = read_study_directory(directory)
    verdicts = compute_verdicts(name, study, configurations)
    tables = build_tables(study, configurations, verdicts)
    texts = {
        MARKDOWN_FILE: to_markdown(tables),
        "table.tex": to_latex(tables),
        "table.csv": to_csv(verdicts.round(4)),
    }
    for file, text in texts.items():
        (directory / file).write_text(text, "utf-8", newline="")
    for view in study.views if figures else ():
        if figure := draw_view(view, configurations):
            (directory / "figures").mkdir(exist_ok=True)
            save_figure(figure, directory / "figures" / view.name)
    return verdicts

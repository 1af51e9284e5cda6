"""The command `tune`."""

from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from harness.cli.run_commands import convert_to_keywords, print_comparison, run_command


def _create_search_option(help: str, metavar: str = "N") -> Any:
    return Option(help=help, metavar=metavar, rich_help_panel="Search")


def tune_command(
    trials: Annotated[
        int | None, _create_search_option("The budget of a method on a data set; 20.")
    ] = None,
    seconds: Annotated[
        float | None, _create_search_option("A budget in measured time instead.", "S")
    ] = None,
    repeats: Annotated[
        int, _create_search_option("Seeds that a trial's score is the mean of.")
    ] = 1,
    confirm_seeds: Annotated[
        int, _create_search_option("Further seeds that decide among the finalists.")
    ] = 5,
    search_seed: Annotated[int, _create_search_option("Seeds the choice of trials.")] = 0,
    search_model: Annotated[
        bool,
        Option(
            "--search-model",
            help="Also search depth, width, norm and residual.",
            rich_help_panel="Search",
        ),
    ] = False,
    out: Annotated[
        Path, Option(metavar="DIR", help="Where the trials, winners.toml and the records go.")
    ] = Path("tuned"),
    **shared: Any,
) -> None:
    """Tune every method on the same budget, and compare the winners on new seeds.

    It sees validation scores only. A setting that you give a value is not searched.
    """
    from harness.sweep.tuning.api import tune_records

    shared |= {"trials": trials, "seconds": seconds, "repeats": repeats}
    shared |= {"confirm_seeds": confirm_seeds, "search_seed": search_seed}
    shared |= {"search_model": search_model}
    print_comparison(tune_records(**convert_to_keywords(shared), out=out))


def _merge_run_parameters() -> list[Parameter]:
    options = {**signature(run_command).parameters, **signature(tune_command).parameters}
    return [option for name, option in options.items() if name not in ("dry_run", "shared")]


vars(tune_command)["__signature__"] = signature(tune_command).replace(
    parameters=_merge_run_parameters()
)

"""Thin commands over the API. Each imports what it needs when it runs, so that --help is quick."""

import atexit
import gc
import logging
import sys
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from harness.cli.audit_commands import audit_command
from harness.cli.data_commands import import_command, info_command
from harness.cli.predict_commands import predict_command
from harness.cli.report_commands import export_command, report_command, table_command
from harness.cli.reproduce_commands import reproduce_command
from harness.cli.run_commands import list_command, run_command
from harness.cli.scaffold_commands import new_method_command
from harness.cli.tune_commands import tune_command
from harness.errors import UsageError


class _Command(TyperCommand):
    """Typer's help would show a flag as `--dry-run <bool>`, although it takes no value."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _clear_flag_metavars(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _clear_flag_metavars(super().get_params(ctx))


def _clear_flag_metavars(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


app = typer.Typer(
    cls=_Group,
    help="Compare ways to scale GNN training under one protocol.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("run", cls=_Command)(run_command)
app.command("tune", cls=_Command)(tune_command)
app.command("predict", cls=_Command)(predict_command)
app.command("table", cls=_Command)(table_command)
app.command("report", cls=_Command)(report_command)
app.command("export", cls=_Command)(export_command)
app.command("audit", cls=_Command)(audit_command)
app.command("reproduce", cls=_Command)(reproduce_command)
app.command("list", cls=_Command)(list_command)
app.command("new-method", cls=_Command)(new_method_command)
app.command("info", cls=_Command)(info_command)
app.command("import", cls=_Command)(import_command)


def main() -> None:
    logging.basicConfig(format="%(message)s")
    # Imports and records make many objects and no garbage, so collections would be in vain.
    gc.set_threshold(50_000)
    try:
        arguments = sys.argv[1:] or ["--help"]
        sys.exit(app(arguments, prog_name="gnn-harness", standalone_mode=False))
    except UsageError as error:
        message = str(error)
    except typer.TyperException as error:
        message = error.format_message()
    finally:
        atexit.register(gc.freeze)  # The collections at exit would visit all of torch's objects.
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)

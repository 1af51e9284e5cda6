"""The command `new-method`."""

from typing import Annotated

import typer


def new_method_command(name: Annotated[str, typer.Argument(help="The method's name.")]) -> None:
    """Write NAME.py, a plugin that works, to start your own method from."""
    from harness.scaffold import new_method

    path = new_method(name)
    print(f"Wrote {path}. Next:")
    print(f"  gnn-harness audit --plugin {path} {path.stem}")
    print(f"  gnn-harness run --plugin {path} --method {path.stem} --method gcn")

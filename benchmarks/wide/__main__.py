"""python -m benchmarks.wide, which `tox -e wide` runs. It prints two Markdown tables."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.tables import print_table
from benchmarks.wide import commands, runs
from benchmarks.wide.graphs import NODES, write_files


def main() -> None:
    argparse.ArgumentParser("tox -e wide --", description=__doc__).parse_args()
    with TemporaryDirectory() as scratch:
        home, columns = Path(scratch), {}
        commands.called(write_files(NODES["small"], home / "warm-up"))  # imports and compiles
        for size, nodes in NODES.items():
            files = write_files(nodes, home / size)
            columns[f"Typed, {size}"] = commands.typed(files)
            columns[f"Python, {size}"] = commands.called(files)
        print_table(
            {"Command": f"`{name}`"}
            | {heading: f"{seconds[name]:.2f}" for heading, seconds in columns.items()}
            for name in columns["Typed, small"]
        )
        print_table(runs.rows(home / "large" / "python" / "graph", home / "runs"))


if __name__ == "__main__":
    main()

"""Markdown tables, printed a row at a time as each is measured."""

from collections.abc import Iterable


def print_table(rows: Iterable[dict[str, str]]) -> None:
    for index, row in enumerate(rows):
        if index == 0:
            print(f"\n| {' | '.join(row)} |\n|{'---|' * len(row)}")
        print(f"| {' | '.join(row.values())} |", flush=True)

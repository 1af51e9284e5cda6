"""Time and memory of one epoch from disk on synthetic-papers, at two fractions of its size."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.tables import print_table
from harness.data import Dataset, load_dataset, open_stored
from harness.data.disk import MAX_CONVERSION_BYTES, use_disk
from harness.data.store import is_stored, write_stored
from harness.data.synthetic import SYNTHETIC
from harness.records import Record
from harness.sweep.api import run_records

NAME, METHODS = "synthetic-papers", ("graphsage", "sgc")
# One epoch fixes the number of steps, in proportion to the graph.
PROTOCOL = {"placement": "disk", "epochs": 1, "validate_every": 1}


def load_graph(fraction: float, directory: Path | None) -> Dataset:
    """Generate it once. Unlike the cache, `directory` keeps it when the product's code changes."""
    name = f"{NAME}@{fraction:g}"
    if directory is None:
        return load_dataset(name)
    if not is_stored(directory / name):
        with use_disk(MAX_CONVERSION_BYTES):
            write_stored(SYNTHETIC[NAME].scale(fraction).generate(name), directory / name)
    return open_stored(directory / name)


def get_measures(record: Record) -> dict[str, float]:
    """Return the measures that grow with the graph."""
    if (result := record.result) is None:
        raise SystemExit(f"{record.identity.method}: {record.status}: {record.message}")
    return {
        "Steps": result.steps,
        "Prepare (s)": result.prepare_s,
        "Epoch (s)": result.sample_s + result.compute_s,
        "Evaluation (s)": result.eval_s,
        "Training memory (MiB)": result.train_host_mib or 0,
        "Peak memory (MiB)": result.peak_host_mib,
        "Read in the epoch (MiB)": (result.read_mib_per_step or 0) * result.steps,
    }


def compare_sizes(
    method: str, fractions: list[float], small: dict[str, float], large: dict[str, float]
) -> list[dict[str, str]]:
    """Return both measured rows, their ratio, and the larger one scaled to the full size."""
    rows = {
        f"{fractions[0]:g}": small,
        f"{fractions[1]:g}": large,
        f"growth (graph: x{fractions[1] / fractions[0]:g})": {
            name: large[name] / small[name] for name in small
        },
        "1, a linear projection": {name: value / fractions[1] for name, value in large.items()},
    }
    return [
        {"Method": method, "Fraction": label}
        | {name: f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for name, x in measures.items()}
        for label, measures in rows.items()
    ]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.disk", description=__doc__)
    parser.add_argument("--directory", type=Path, help="keeps the graphs; by default, the cache")
    parser.add_argument("--fractions", type=float, nargs=2, default=[0.01, 0.1])
    options = parser.parse_args(arguments)
    graphs = [load_graph(fraction, options.directory) for fraction in options.fractions]
    with TemporaryDirectory() as out:
        records = run_records(graphs, METHODS, seeds=1, device="cpu", out=out, **PROTOCOL)
    measures = {(x.identity.method, x.identity.dataset): get_measures(x) for x in records}
    rows = []
    for method in METHODS:
        small, large = (measures[method, graph.name] for graph in graphs)
        rows += compare_sizes(method, options.fractions, small, large)
    print(f"{NAME} (synthetic), placement disk. Memory excludes the page cache.\n")
    print_table(rows)
    print("The projection was not run. It holds only while the page cache can keep the files.")


if __name__ == "__main__":
    main()

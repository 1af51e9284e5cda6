"""Projects the efficiency on many machines from the counts of runs at 1, 2, 4 and 8 ranks.

Each machine takes one of today's whole batches, so a step takes as long as in one process, plus
the rows that it receives, extrapolated linearly in log(ranks) from 4 and 8 ranks, and a ring
all-reduce of the gradients. Nothing overlaps, and latency and uneven shares are left out. The
figure in parentheses adds the other machines' sampling, where each rank samples the whole batch.
"""

import argparse
import json
import math
from pathlib import Path

import pandas as pd

import harness
from benchmarks.tables import print_table

MEASURED_SIZES, PROJECTED_SIZES = (2, 4, 8), (16, 64)
DEFAULT_BANDWIDTH_GBITS = 10.0


def format_efficiency(runs: pd.DataFrame, machine_count: int, bandwidth_gbits: float) -> str:
    """`runs` has one row for each world size, which is its index."""
    alone, traffic = runs.loc[1], runs.communication_mib_per_step
    row_mib = traffic[8] + max(traffic[8] - traffic[4], 0) * math.log2(machine_count / 8)
    gradient_mib = 2 * runs.gradient_mib[8] * (machine_count - 1) / machine_count
    added_s = (row_mib + gradient_mib) * 2**20 * 8 / (bandwidth_gbits * 1e9)
    step_s = alone.train_s / alone.steps
    text = f"{step_s / (step_s + added_s):.0%}"
    if json.loads(runs.protocol[8])["rank_sampling"] == "own":
        return text
    added_s += (machine_count - 1) * alone.sample_s / alone.steps
    return f"{text} ({step_s / (step_s + added_s):.0%})"


def list_rows(directory: Path, bandwidth_gbits: float) -> list[dict[str, str]]:
    runs = harness.export(directory).query("status == 'ok'")
    # Leave out the runs that compare other partitions and caches.
    runs = runs[[json.loads(text).get("cache_fraction") != 0 for text in runs.protocol]]
    rows = []
    for method, group in runs.groupby("method"):
        by_size = group.set_index("world_size")
        row = {"Method": f"`{method}`"}
        for size in MEASURED_SIZES:
            row[f"{size} ranks"] = f"{by_size.communication_mib_per_step[size]:.3f}"
        for size in PROJECTED_SIZES:
            row[f"{size} machines"] = format_efficiency(by_size, size, bandwidth_gbits)
        rows.append(row)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, default=Path("results/ranks"))
    parser.add_argument("--bandwidth", type=float, default=DEFAULT_BANDWIDTH_GBITS, help="Gbit/s")
    arguments = parser.parse_args()
    print("MiB sent a step, and the projected efficiency")
    print_table(list_rows(arguments.directory, arguments.bandwidth))

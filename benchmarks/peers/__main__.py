"""python -m benchmarks.peers, which `tox -e peers` runs."""

import argparse
import sys
from dataclasses import asdict
from fnmatch import filter as matching
from pathlib import Path
from statistics import median
from time import perf_counter

import psutil

from benchmarks.peers.environments import ROOT, get_instruction_set, measure_in_subprocess
from benchmarks.peers.graphs import export_graph, export_growth_graph, export_partition
from benchmarks.peers.report import report, write_summary
from benchmarks.peers.results import PEERS, SIDES, Results
from benchmarks.peers.rows import GROWTH_NODES, ROWS
from harness.errors import UsageError, create_unknown_name_error
from harness.records import get_timestamp
from harness.records.versions import get_harness_digest
from harness.sweep.machine import choose_hardware

NAMES = [*ROWS, *GROWTH_NODES]
PAGE, PUBLISHED = ROOT / "docs" / "speed.md", Path(__file__).with_name("measured.json")


def main(arguments: list[str] | None = None) -> int:
    parser = _create_parser()
    options = parser.parse_args(arguments)
    home = options.home.expanduser().resolve()
    out = options.out or home / ("quick.json" if options.quick else "results.json")
    if options.quick and options.publish:
        parser.error("the figures of --quick mean nothing, so they are not published")
    try:
        results = Results.read(out) if options.report else _measure(options, home, out)
        if options.publish:
            _publish(results)
    except UsageError as error:
        parser.error(str(error))
    print(report(results))
    return int(any("error" in m for row in results.measurements.values() for m in row.values()))


def _measure(options: argparse.Namespace, home: Path, out: Path) -> Results:
    if unknown_name := next((only for only in options.only if not matching(NAMES, only)), None):
        raise create_unknown_name_error("row", unknown_name, NAMES)
    if min(options.repeats, options.rounds) < 1:
        raise UsageError("--repeats and --rounds must be at least 1")
    names = [n for n in NAMES if any(matching([n], only) for only in options.only or ["*"])]
    hardware = choose_hardware("cpu", options.threads)
    results = Results.open(out, asdict(hardware), options.quick, get_instruction_set())
    source = get_harness_digest()

    def take(name: str, side: str, first: bool) -> None:
        directory, start = _graph(name, home, options.quick), perf_counter()
        found = measure_in_subprocess(
            side,
            home,
            name=name,
            directory=directory,
            repeats=options.repeats,
            threads=hardware.threads,
            quick=options.quick,
            scored=first and not (options.no_score or side.endswith("-tuned")),
            best_peer_seconds=results.seconds(
                name, results.fastest(name, [p for p in PEERS if p != side])
            ),
        )
        elapsed = perf_counter() - start
        add = results.add if first else results.add_round
        add(name, side, found | {"taken": get_timestamp(), "process_s": elapsed, "source": source})
        results.save(out)
        shown = f"{median(found['seconds']):.4g} s" if "seconds" in found else found.get("error")
        print(f"{name}, {side}: {shown or 'done'} [{elapsed:.0f} s]", file=sys.stderr)

    for name in names:
        for side in results.pending(name, options.side, options.again, source):
            take(name, side, first=True)
        for side in results.pending_rounds(name, options.side, options.rounds):
            take(name, side, first=False)
    return results


def _graph(name: str, home: Path, quick: bool) -> Path:
    if name in GROWTH_NODES:
        return export_growth_graph(GROWTH_NODES[name] // (25 if quick else 1), home)
    row = ROWS[name].quick() if quick else ROWS[name]
    directory = export_graph(row.graph, home, quick)
    if name == "clustergcn":
        export_partition(directory, row)
    return directory


def _publish(results: Results) -> None:
    write_summary(PAGE, results)
    results.save(PUBLISHED)


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tox -e peers --", description="Times the product and peers.")
    add, several = parser.add_argument, {"nargs": "+", "action": "extend", "default": []}
    add("--only", **several, metavar="ROW", help=f"names or patterns among: {', '.join(NAMES)}")  # type: ignore[arg-type]
    add("--side", **several, choices=SIDES, metavar="SIDE", help=", ".join(SIDES))  # type: ignore[arg-type]
    add("--repeats", type=int, default=3, help="timed epochs or runs (3)")
    add("--rounds", type=int, default=3, help="processes for each side of a ratio, in turn (3)")
    add("--threads", type=int, default=psutil.cpu_count(logical=False), help="(one a core)")
    add("--again", action="store_true", help="replace what the file already holds")
    add("--no-score", action="store_true", help="skip the steps' test scores, which take long")
    add("--quick", action="store_true", help="toy graphs, to check that everything runs")
    add("--report", action="store_true", help="print the file's tables and measure nothing")
    add("--publish", action="store_true", help="write the tables into docs/speed.md")
    add("--home", type=Path, default=ROOT / "build" / "peers", help="for environments and graphs")
    add("--out", type=Path, help="the JSON file to add to (HOME/results.json)")
    return parser


if __name__ == "__main__":
    sys.exit(main())

"""The measurements as Markdown."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.peers import rows
from benchmarks.peers.results import PEERS, SIDES, TUNED, Measurement, Results
from benchmarks.peers.rows import GRAPHSAGE_ROWS, GROWTH_NODES, ROWS, Row
from harness.errors import UsageError
from harness.records import Hardware

Cells = Iterator[list[str]]
# A title, the headings and a function for the rows.
Table = tuple[str, str, Callable[[Results], Cells]]
MARKER = "<!-- tox -e peers -- --report --publish writes the rest. -->"


def report(results: Results) -> str:
    """Every table, with targets. Times are medians (least–greatest, count)."""
    tables = [
        ("Time", "Work | Product | Fastest peer | Ratio | Target | Fastest tuned | Ratio", _times),
        ("Geometric means", "Over | Against peers | Ratio | Target", _means),
        ("Peak memory", "Work | Product, MiB | Fastest peer, MiB | Share | Target", _memory),
        ("Distance from the floor", "Work | Floor | Set by | Step over floor | Aim", _floors),
        ("bfloat16", "Work | float32 | bfloat16 | Ratio | Scores", _bfloat16),
        ("Ten times the nodes", "Family | Step | At ten times | Ratio | Entries ratio", _growth),
        ("Every measurement", "Work | Side | Time | Peak, MiB | Score | Last loss", _all),
    ]
    return _render(results, tables, _list_notes(results))


def summarise(results: Results) -> str:
    """The tables of docs/speed.md."""
    columns = "Work | gnn-harness | Fastest peer | Ratio | Ratio, tuned"
    tables = [
        ("From the command to the test score", f"{columns} | Scores", partial(_list_rows, True)),
        ("Steps and stages", f"{columns} | Peak MiB", partial(_list_rows, False)),
    ]
    return _render(results, tables, _list_notes(results, lists_absent=False))


def _render(results: Results, tables: Sequence[Table], notes: Iterable[str]) -> str:
    graphs = (
        "These are toy graphs, so the figures mean nothing."
        if results.quick
        else "The arxiv, reddit and products graphs are synthetic, of the real ones' sizes."
    )
    parts = [f"{Hardware(**results.hardware)} with **{results.instruction_set}**. {graphs}"]
    for title, header, cells in tables:
        if body := list(cells(results)):
            parts += [f"### {title}", _format_table(header.split(" | "), body)]
    return "\n\n".join([*parts, "\n".join(notes)])


def _list_rows(is_command: bool, results: Results) -> Cells:
    for row in _list_measured_rows(results):
        peer = results.fastest(row.name, PEERS)
        both = results.get(row.name, "product"), results.get(row.name, peer)
        if (row.kind == "command") == is_command and all(both):
            figure = ("score", ".1f") if is_command else ("peak_mib", ",.0f")
            yield [
                row.title,
                _format_time(both[0], has_spread=False),
                f"{peer}: {_format_time(both[1], has_spread=False)}",
                _format_ratio(ratio(results, row.name, PEERS)),
                _format_ratio(compute_tuned_ratio(results, row.name)),
                "/".join(filter(None, (_format_number(found, *figure) for found in both))),
            ]


def write_summary(page: Path, results: Results) -> None:
    """Replaces all that follows the page's marker."""
    method, marker, _ = page.read_text("utf-8").partition(MARKER)
    if not marker:
        raise UsageError(f"{page} lacks the line {MARKER}")
    page.write_text(f"{method}{MARKER}\n\n{summarise(results)}\n", "utf-8")


def ratio(results: Results, name: str, peers: Sequence[str]) -> float | None:
    """How many times faster the product is than the fastest of `peers`."""
    own, peer = (results.seconds(name, side) for side in ("product", results.fastest(name, peers)))
    return peer / own if own and peer else None


def compute_tuned_ratio(results: Results, name: str) -> float | None:
    """Where tuning slows a peer down, its time as installed stands."""
    return ratio(results, name, PEERS + TUNED) if results.fastest(name, TUNED) else None


def _times(results: Results) -> Cells:
    for row in _list_measured_rows(results):
        peer, tuned = results.fastest(row.name, PEERS), results.fastest(row.name, TUNED)
        installed = ratio(results, row.name, PEERS)
        yield [
            row.title,
            _format_time(results.get(row.name, "product")),
            f"{peer}: {_format_time(results.get(row.name, peer))}" if peer else "",
            _format_ratio(installed),
            _verdict(results, row, installed),
            f"{tuned}: {_format_time(results.get(row.name, tuned))}" if tuned else "",
            _format_ratio(compute_tuned_ratio(results, row.name)),
        ]


def _verdict(results: Results, row: Row, found: float | None) -> str:
    if found is None:
        return f"{row.target:g}x"
    if row.kind != "partition":
        return f"{row.target:g}x {_format_verdict(found >= row.target)}"
    best = max(results.get(row.name, peer).get("score", 0) for peer in PEERS)
    kept = results.get(row.name, "product")["score"] / best
    met = _format_verdict(found >= row.target and kept >= rows.KEPT_EDGES_TARGET)
    return f"{row.target:g}x {met}, keeping {kept:.1%} as many edges"


def _means(results: Results) -> Cells:
    for over, names, tuned, target in (
        ("GraphSAGE steps", GRAPHSAGE_ROWS, False, rows.GRAPHSAGE_MEAN_TARGET),
        ("GraphSAGE steps", GRAPHSAGE_ROWS, True, rows.TUNED_MEAN_TARGET),
        ("All rows", rows.AVERAGED_ROWS, True, rows.TUNED_MEAN_TARGET),
    ):
        found = [
            compute_tuned_ratio(results, n) if tuned else ratio(results, n, PEERS) for n in names
        ]
        if known := list(filter(None, found)):
            mean, whole = geometric_mean(known), len(known) == len(names)
            verdict = (
                _format_verdict(mean >= target)
                if whole
                else f"open: {len(known)} of {len(names)} rows"
            )
            against = "tuned" if tuned else "as installed"
            yield [over, against, _format_ratio(mean), f"{target}x {verdict}"]


def _memory(results: Results) -> Cells:
    for row in _list_measured_rows(results):
        side = results.fastest(row.name, PEERS)
        own, peer = (results.get(row.name, s).get("peak_mib") for s in ("product", side))
        if row.large and own is not None and peer:
            verdict = f"{rows.MEMORY_TARGET} {_format_verdict(own / peer <= rows.MEMORY_TARGET)}"
            yield [row.title, f"{own:,.0f}", f"{side}: {peer:,.0f}", f"{own / peer:.2f}", verdict]


def _floors(results: Results) -> Cells:
    for row in _list_measured_rows(results):
        own, floor = results.seconds(row.name, "product"), results.seconds(row.name, "floor")
        if own and floor:
            found = results.get(row.name, "floor")
            name, flops = max(found["products"].items(), key=lambda pair: pair[1])
            rate = (
                f"{found['bandwidth'] / 1e9:.0f} GB/s"
                if found["bound"] == "memory"
                else f"{flops / 1e9:.0f} GFLOP/s ({name})"
            )
            verdict = f"{rows.FLOOR_AIM}x {_format_verdict(own / floor <= rows.FLOOR_AIM)}"
            bound, shown = f"{found['bound']} at {rate}", f"{_format_digits(1000 * floor)} ms"
            yield [row.title, shown, bound, _format_ratio(own / floor), verdict]


def _bfloat16(results: Results) -> Cells:
    for row in _list_measured_rows(results):
        both = [results.get(row.name, side) for side in ("product", "product-bfloat16")]
        if all(both):
            faster = _format_ratio(divide_medians(*both))
            scores = ", ".join(
                filter(None, (_format_number(found, "score", ".1f") for found in both))
            )
            yield [row.title, *map(_format_time, both), faster, scores]


def _growth(results: Results) -> Cells:
    small, large = (results.get(name, "product").get("families", {}) for name in GROWTH_NODES)
    for family in filter(large.get, small):
        before, after = small[family], large[family]
        changes = divide_medians(after, before), after["entries"] / before["entries"]
        yield [family, _format_time(before), _format_time(after), *map(_format_ratio, changes)]


def _all(results: Results) -> Cells:
    for row in _list_measured_rows(results):
        for side in SIDES:
            if side != "floor" and (found := results.get(row.name, side)):
                formats = {"peak_mib": ",.0f", "score": ".1f", "loss": ".3f"}
                yield [
                    row.name,
                    side,
                    _format_time(found),
                    *(_format_number(found, *f) for f in formats.items()),
                ]


def _list_notes(results: Results, lists_absent: bool = True) -> Iterator[str]:
    environments: dict[str, None] = {}
    for name, sides in results.measurements.items():
        for side, found in sides.items():
            if "error" in found:
                yield f"- **{side} failed on {name}**, {found['error']}"
                continue
            listed = ", ".join(" ".join(pair) for pair in found["versions"].items())
            lacks = side.startswith("pyg") and "pyg-lib" not in found["versions"]
            environments[listed + "; from pip, **without pyg-lib**" * lacks] = None
    for peer in PEERS if lists_absent else ():
        if absent := [
            row.name
            for row in _list_measured_rows(results)
            if peer in row.peers and peer not in results.measurements[row.name]
        ]:
            yield f"- {peer} was not run on: {', '.join(absent)}"
    yield from (f"- {environment}" for environment in environments)


def divide_medians(first: Measurement, second: Measurement) -> float:
    return median(first["seconds"]) / median(second["seconds"])


def _list_measured_rows(results: Results) -> list[Row]:
    return [row for name, row in ROWS.items() if name in results.measurements]


def _format_time(found: Measurement, has_spread: bool = True) -> str:
    if not found:
        return ""
    seconds = found["seconds"]
    unit, factor = ("s", 1) if median(seconds) >= 1 else ("ms", 1000)
    middle, least, greatest = (_format_digits(factor * of(seconds)) for of in (median, min, max))
    spread = f"{least}–{greatest}, " if len(seconds) > 1 else ""
    return f"{middle} {unit}" + f" ({spread}n={len(seconds)})" * has_spread


def _format_digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):g}"


def _format_number(found: Measurement, key: str, style: str) -> str:
    return format(found[key], style) if key in found else ""


def _format_ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def _format_verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def _format_table(header: list[str], body: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *body])

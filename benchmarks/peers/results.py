"""The JSON file of raw measurements, and what is still to be measured."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.peers.rows import BFLOAT16_ROWS, GROWTH_NODES, ROWS, Row
from harness.errors import UsageError
from harness.records.atomic import write_atomically

PEERS = ("dgl", "graphbolt", "pyg")
TUNED = tuple(f"{peer}-tuned" for peer in PEERS)
SIDES = ("product", *PEERS, *TUNED, "product-bfloat16", "floor")
# Unless asked for by name, a peer further than this behind the fastest is not run again tuned.
TUNED_WITHIN = 1.25

Measurement = dict[str, Any]


@dataclass
class Results:
    hardware: dict[str, Any]
    quick: bool
    instruction_set: str
    # By row, then by side.
    measurements: dict[str, dict[str, Measurement]] = field(default_factory=dict)

    @classmethod
    def open(
        cls, file: Path, hardware: dict[str, Any], quick: bool, instruction_set: str
    ) -> "Results":
        if not file.exists():
            return cls(hardware, quick, instruction_set)
        found = cls.read(file)
        if (found.hardware, found.quick, found.instruction_set) != (
            hardware,
            quick,
            instruction_set,
        ):
            raise UsageError(f"{file} is from other hardware, threads or scale; give another --out")
        return found

    @classmethod
    def read(cls, file: Path) -> "Results":
        try:
            return cls(**json.loads(file.read_text()))
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(f"cannot read measurements from {file}: {error}") from error

    def save(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, (json.dumps(asdict(self), indent=1) + "\n").encode())

    def add(self, name: str, side: str, measurement: Measurement) -> None:
        self.measurements.setdefault(name, {})[side] = measurement

    def add_round(self, name: str, side: str, measurement: Measurement) -> None:
        """Pools the times of another process with those stored. A failure replaces them."""
        stored = self.get(name, side)
        if "error" not in measurement:
            seconds = stored["seconds"] + measurement["seconds"]
            measurement = stored | {"seconds": seconds, "rounds": stored.get("rounds", 1) + 1}
        self.add(name, side, measurement)

    def get(self, name: str, side: str | None) -> Measurement:
        """Empty if it is missing or failed."""
        found = self.measurements.get(name, {}).get(side or "", {})
        return {} if "error" in found else found

    def seconds(self, name: str, side: str | None) -> float | None:
        return median(found["seconds"]) if (found := self.get(name, side)) else None

    def fastest(self, name: str, sides: Sequence[str]) -> str | None:
        timed = {side: seconds for side in sides if (seconds := self.seconds(name, side))}
        return min(timed, key=timed.__getitem__, default=None)

    def pending(self, name: str, sides: Sequence[str], again: bool, source: str) -> Iterator[str]:
        """A row's sides, in turn. Add each measurement before taking the next.

        What the product measured under another `source` digest is taken again.
        """
        for side in ["product"] if name in GROWTH_NODES else list_sides(ROWS[name]):
            is_requested = side in sides if sides else self._is_contender(name, side)
            stored = self.get(name, side)
            outdated = side not in PEERS + TUNED and stored.get("source") != source
            if is_requested and (again or outdated or not stored):
                yield side

    def pending_rounds(self, name: str, sides: Sequence[str], rounds: int) -> Iterator[str]:
        """The sides that a row's ratios rest on, in turn. Add each round before taking the next.

        A machine's speed drifts, and taking turns lets every side meet the same drift.
        """
        if name not in ROWS or ROWS[name].kind == "partition":
            return
        for done in range(1, rounds):
            for group in ["product"], PEERS, TUNED:
                side = self.fastest(name, group)
                due = self.get(name, side).get("rounds", 1) <= done
                if side and due and (side in sides or not sides):
                    yield side

    def _is_contender(self, name: str, side: str) -> bool:
        if side == "product-bfloat16":
            return name in BFLOAT16_ROWS
        if side not in TUNED:
            return True
        own = self.seconds(name, side.removesuffix("-tuned"))
        best = self.seconds(name, self.fastest(name, PEERS))
        return bool(own and best and own <= best * TUNED_WITHIN)


def list_sides(row: Row) -> list[str]:
    sides = ["product", *row.peers, *(f"{peer}-tuned" for peer in row.peers)]
    if row.kind == "step":
        sides.append("product-bfloat16")
        sides += ["floor"] * (row.layer is None and row.task == "node")
    return sides

"""What a measuring process is asked for."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.peers.rows import ROWS, Row


@dataclass(frozen=True)
class Request:
    side: str
    name: str
    directory: str
    repeats: int
    threads: int
    quick: bool
    scored: bool
    # Scoring takes long, so a peer that is slower than these seconds skips it.
    best_peer_seconds: float | None = None

    @property
    def row(self) -> Row:
        return ROWS[self.name].quick() if self.quick else ROWS[self.name]

    @property
    def runs(self) -> int:
        return 1 if self.row.once else self.repeats

    def array(self, name: str) -> np.ndarray:
        return np.load(Path(self.directory, f"{name}.npy"))


def get_derived_path(directory: str | Path, name: str) -> Path:
    """The file of an array that is derived from a graph once, off the clock, for all peers."""
    return Path(f"{directory}-{name}.npy")


def save_atomically(file: Path, array: np.ndarray) -> None:
    """Written under another name first, so that an interrupted process leaves no half of it."""
    np.save(draft := file.with_suffix(".draft.npy"), array)
    draft.replace(file)

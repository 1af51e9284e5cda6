"""Data sets: published, generated and imported. Importing this needs NumPy and SciPy only."""

from harness.data.dataset import METRICS, Dataset, Split
from harness.data.importing import Imported, import_graph
from harness.data.loading import check_source, find_catalogue_name, list_catalogue, load_dataset
from harness.data.splits import SPLITS, describe_split, get_default_split, make_split
from harness.data.store import open_stored, store_dataset
from harness.data.summary import compute_facts, info

__all__ = [
    "METRICS",
    "SPLITS",
    "Dataset",
    "Imported",
    "Split",
    "check_source",
    "compute_facts",
    "describe_split",
    "find_catalogue_name",
    "get_default_split",
    "import_graph",
    "info",
    "list_catalogue",
    "load_dataset",
    "make_split",
    "open_stored",
    "store_dataset",
]

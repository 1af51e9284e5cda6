"""The published data sets: their URLs, readers, metrics and protocols."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.data import readers, wordnet
from harness.data.checksums import SHA256
from harness.data.cleaning import PARTS
from harness.data.dataset import Dataset
from harness.data.disk import DiskError
from harness.data.download import FORMAT_ERRORS, Download, find_corrupt_files, verify_pickles
from harness.data.progress import print_progress
from harness.errors import UsageError


@dataclass(frozen=True)
class Published:
    description: str
    folder: str
    downloads: tuple[Download, ...]
    read: Callable[[Path], readers.Arrays]
    metric: str = "accuracy"
    inductive: bool = False
    synthetic: bool = False

    @property
    def nodes(self) -> int:
        """The published graph's size, as the description gives it."""
        return int(re.findall(r"([\d,]+) nodes", self.description)[0].replace(",", ""))

    def convert(self, name: str, directory: Path) -> Dataset:
        verify_pickles(directory, self.downloads)
        print_progress(f"Converting {name}, once")
        try:
            return Dataset.from_arrays(
                name,
                **self.read(directory),
                metric=self.metric,
                inductive=self.inductive,
                synthetic=self.synthetic,
                is_published=True,
            )
        except DiskError:
            raise
        except (OSError, RuntimeError, *FORMAT_ERRORS) as error:
            reason = " ".join(str(error).split())
            source = ", ".join(map(str, find_corrupt_files(directory, self.downloads))) or directory
            raise UsageError(
                f"cannot read {name} from {source} ({reason}); "
                "delete the damaged file to have it downloaded again"
            ) from error


def _define_planetoid(name: str, description: str) -> Published:
    base = "https://github.com/kimiyoung/planetoid/raw/master/data"
    downloads = tuple(
        Download(f"{base}/{file}", (f"raw/{file}",), sha256, not file.endswith("test.index"))
        for file, sha256 in SHA256.items()
        if file.startswith(f"ind.{name.lower()}.")
    )
    return Published(description, f"Planetoid/{name}", downloads, readers.read_planetoid)


def _define_shchur(directory: str, file: str, description: str) -> Published:
    url = f"https://github.com/shchur/gnn-benchmark/raw/master/data/npz/{file}.npz"
    raw = f"raw/{file}.npz"
    read = partial(readers.read_shchur, file=raw)
    return Published(description, directory, (Download(url, (raw,)),), read)


def _define_heterophilous(name: str, description: str, synthetic: bool = False) -> Published:
    url = f"https://github.com/yandex-research/heterophilous-graphs/raw/main/data/{name}.npz"
    raw = f"raw/{name}.npz"
    return Published(
        description,
        f"HeterophilousGraphDataset/{name}",
        (Download(url, (raw,), SHA256[f"{name}.npz"]),),
        partial(readers.read_heterophilous, file=raw),
        metric="roc-auc",
        synthetic=synthetic,
    )


def _define_dgl(
    directory: str,
    files: list[str],
    read: Callable[[Path], readers.Arrays],
    metric: str,
    description: str,
) -> Published:
    url = f"https://data.dgl.ai/dataset/{directory.lower()}.zip"
    download = Download(url, tuple(f"raw/{file}" for file in files), unpack_to="raw")
    return Published(description, directory, (download,), read, metric, inductive=True)


def _define_graphsaint(directory: str, drive_ids: list[str], description: str) -> Published:
    files = ("adj_full.npz", "feats.npy", "class_map.json", "role.json")
    downloads = tuple(
        Download(f"https://drive.usercontent.google.com/download?id={key}&confirm=t", (f"raw/{f}",))
        for f, key in zip(files, drive_ids, strict=True)
    )
    return Published(
        description,
        directory,
        downloads,
        lambda root: readers.read_graphsaint(root / "raw"),
        inductive=True,
    )


def _define_ogb(
    name: str, split: str, features: str | None, metric: str, description: str
) -> Published:
    """Without `features`, this defines the data set's edges and labels alone."""
    tables = [f"raw/{table}" for table in ("edge", "node-label", features) if table]
    tables += [f"split/{split}/{part}" for part in PARTS]
    url = f"http://snap.stanford.edu/ogb/data/nodeproppred/{name}.zip"
    files = tuple(f"{table}.csv.gz" for table in tables)
    download = Download(url, files, fallbacks=() if features else (f"ogbn_{name}",))
    directory = f"ogbn_{name}" if features else f"ogbn_{name}_structure"
    read = partial(readers.read_ogb, split=split, features=features)
    return Published(description, directory, (download,), read, metric)


PUBLISHED = {
    "cora": _define_planetoid("Cora", "citations; 2,708 nodes, 7 classes"),
    "citeseer": _define_planetoid("CiteSeer", "citations; 3,327 nodes, 6 classes"),
    "pubmed": _define_planetoid("PubMed", "citations; 19,717 nodes, 3 classes"),
    "wordnet": Published(
        "word senses; 117,659 nodes, 45 classes",
        "WordNet/raw",
        (
            Download(
                "https://wordnetcode.princeton.edu/3.0/WNdb-3.0.tar.gz",
                tuple(wordnet.SYNSET_COUNTS),
                fallbacks=("/usr/share/wordnet",),  # Debian's package wordnet-base
            ),
        ),
        wordnet.read_wordnet,
    ),
    "reddit": _define_dgl(
        "Reddit",
        ["reddit_data.npz", "reddit_graph.npz"],
        readers.read_reddit,
        "accuracy",
        "posts, the dense graph; 232,965 nodes, 41 classes",
    ),
    "reddit2": _define_graphsaint(
        "Reddit2",
        [
            "1sncK996BM5lpuDf75lDFqCiDZyErc1c2",
            "1ZsHaJ0ussP1W722krmEIp_8pwKAoi5b3",
            "1JF3Pjv9OboMNYs2aXRQGbJbc4t_nDd5u",
            "1nJIKd77lcAGU4j-kVNx_AIGEkveIKz3A",
        ],
        "posts, the sparser graph of FastGCN and GraphSAINT; 232,965 nodes, 41 classes",
    ),
    "ppi": _define_dgl(
        "PPI",
        [f"{part}_{end}" for part in PARTS for end in ("graph.json", "feats.npy", "labels.npy")],
        readers.read_ppi,
        "micro-f1",
        "24 protein graphs; 56,944 nodes, 121 labels",
    ),
    "flickr": _define_graphsaint(
        "Flickr",
        [
            "1crmsTbd1-2sEXsGwa2IKnIB7Zd3TmUsy",
            "1join-XdvX3anJU_MLVtick7MgeAQiWIZ",
            "1uxIkbtg5drHTsKt-PAsZZ4_yJmgFmle9",
            "1htXCtuktuCW8TR8KiKfrFDAxUgekQoV7",
        ],
        "images; 89,250 nodes, 7 classes",
    ),
    "ogbn-arxiv": _define_ogb(
        "arxiv", "time", "node-feat", "accuracy", "citations; 169,343 nodes, 40 classes"
    ),
    "ogbn-arxiv-structure": _define_ogb(
        "arxiv",
        "time",
        None,
        "accuracy",
        "citations, structural features; 169,343 nodes, 40 classes",
    ),
    "ogbn-products": _define_ogb(
        "products",
        "sales_ranking",
        "node-feat",
        "accuracy",
        "co-purchases; 2,449,029 nodes, 47 classes",
    ),
    "ogbn-proteins": _define_ogb(
        "proteins", "species", "edge-feat", "roc-auc", "proteins; 132,534 nodes, 112 labels"
    ),
    "ogbn-papers100M": Published(
        "citations; 111,059,956 nodes, 172 classes",
        "ogbn_papers100M",
        (
            Download(
                "http://snap.stanford.edu/ogb/data/nodeproppred/papers100M-bin.zip",
                ("raw/data.npz", "raw/node-label.npz", *(f"split/time/{x}.csv.gz" for x in PARTS)),
            ),
        ),
        partial(readers.read_binary_ogb, split="time"),
    ),
    "amazon-computers": _define_shchur(
        "Amazon/Computers", "amazon_electronics_computers", "co-purchases; 13,752 nodes, 10 classes"
    ),
    "amazon-photo": _define_shchur(
        "Amazon/Photo", "amazon_electronics_photo", "co-purchases; 7,650 nodes, 8 classes"
    ),
    "coauthor-cs": _define_shchur(
        "Coauthor/CS", "ms_academic_cs", "co-authors; 18,333 nodes, 15 classes"
    ),
    "coauthor-physics": _define_shchur(
        "Coauthor/Physics", "ms_academic_phy", "co-authors; 34,493 nodes, 5 classes"
    ),
    "tolokers": _define_heterophilous(
        "tolokers", "crowd workers, heterophilous; 11,758 nodes, 2 classes"
    ),
    "minesweeper": _define_heterophilous(
        "minesweeper", "synthetic grid, heterophilous; 10,000 nodes, 2 classes", synthetic=True
    ),
}

"""Node classification on WordNet 3.0: predict a synset's lexicographer file from its gloss."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from harness.data.readers import Arrays

# The database's files, in node order, with their numbers of synsets.
SYNSET_COUNTS = {"data.noun": 82_115, "data.verb": 13_767, "data.adj": 18_156, "data.adv": 3_621}
FILE_BY_PART_OF_SPEECH = {"n": "data.noun", "v": "data.verb", "a": "data.adj", "r": "data.adv"}
VOCABULARY_SIZE = 1_000
TRAIN_FRACTION = VALID_FRACTION = 0.1


class Synset(NamedTuple):
    key: tuple[str, str]  # file name and byte offset, which is how pointers refer to a synset
    lexicographer_file: int
    pointers: list[tuple[str, str]]
    gloss_words: set[str]


def read_wordnet(directory: Path) -> Arrays:
    synsets = [synset for file in SYNSET_COUNTS for synset in _read_synsets(directory / file)]
    node_by_key = {synset.key: node for node, synset in enumerate(synsets)}
    edges = [
        (src, node_by_key[key]) for src, synset in enumerate(synsets) for key in synset.pointers
    ]
    y = np.array([synset.lexicographer_file for synset in synsets])
    x = _encode_glosses([synset.gloss_words for synset in synsets])
    return {"x": x, "y": y, "edge_index": np.array(edges).T} | _split_by_class(y)


def _read_synsets(path: Path) -> list[Synset]:
    # Indented lines hold the licence. A last line without a newline is truncated.
    lines = [line for line in path.read_text("utf-8").split("\n")[:-1] if not line.startswith(" ")]
    if len(lines) != SYNSET_COUNTS[path.name]:
        raise ValueError(
            f"{path.name} has {len(lines):,} synsets, "
            f"but that of WordNet 3.0 has {SYNSET_COUNTS[path.name]:,}"
        )
    return [_parse_synset(path.name, line) for line in lines]


def _parse_synset(file: str, line: str) -> Synset:
    """Parse `offset lex_filenum type word_count (word id)* pointer_count (pointer)* | gloss`."""
    header, _, gloss = line.partition(" | ")
    fields = header.split()
    count_index = 4 + 2 * int(fields[3], 16)
    # A pointer is four fields: its kind, the target's offset and part of speech, and word numbers.
    pointer_fields = fields[count_index + 1 :][: 4 * int(fields[count_index])]
    files = (FILE_BY_PART_OF_SPEECH[code] for code in pointer_fields[2::4])
    pointers = list(zip(files, pointer_fields[1::4], strict=True))
    gloss_words = set(re.findall("[a-z]+", gloss.lower()))
    return Synset((file, fields[0]), int(fields[1]), pointers, gloss_words)


def _encode_glosses(glosses: list[set[str]]) -> sp.coo_array:
    """Return a binary bag of the words found in the most glosses. Ties break alphabetically."""
    counts = Counter(word for gloss in glosses for word in gloss)
    vocabulary = sorted(counts, key=lambda word: (-counts[word], word))[:VOCABULARY_SIZE]
    column_by_word = {word: column for column, word in enumerate(vocabulary)}
    entries = [
        (row, column_by_word[word])
        for row, gloss in enumerate(glosses)
        for word in gloss
        if word in column_by_word
    ]
    shape = len(glosses), len(vocabulary)
    return sp.coo_array((np.ones(len(entries), np.float32), tuple(np.array(entries).T)), shape)


def _split_by_class(y: np.ndarray) -> Arrays:
    # RandomState's stream is frozen, so the split is the same under every NumPy release.
    nodes = np.random.RandomState(0).permutation(len(y))
    roles = np.full(len(y), 2)
    for label in np.unique(y):
        members = nodes[y[nodes] == label]
        num_train, num_valid = (round(f * len(members)) for f in (TRAIN_FRACTION, VALID_FRACTION))
        roles[members[:num_train]] = 0
        roles[members[num_train : num_train + num_valid]] = 1
    return {"train": roles == 0, "valid": roles == 1, "test": roles == 2}

"""Text columns, as word counts or as the embeddings of a sentence-transformers model."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from harness.data.columns import EncodedColumn, FeatureColumn
from harness.errors import UsageError

MAX_VOCABULARY = 20_000
# Chinese and Japanese have no spaces between words, so each character is a token.
CJK = r"\u3040-\u30ff\u3400-\u9fff"
TOKEN = rf"[{CJK}]|[^\W{CJK}]+"


def count_words(name: str, cells: list[str], keep_all: bool) -> EncodedColumn | None:
    """Counts of the commonest words that two cells share, or None if there is no such word."""
    from sklearn.feature_extraction.text import CountVectorizer

    vectorizer = CountVectorizer(token_pattern=TOKEN, strip_accents="unicode", dtype=np.float32)
    try:
        counts = sp.csr_array(vectorizer.fit_transform(cells))
    except ValueError:  # No cell has a word.
        return None
    words = vectorizer.get_feature_names_out()
    if not keep_all:
        frequencies = np.bincount(counts.indices)
        kept = np.argsort(-frequencies, kind="stable")[:MAX_VOCABULARY]
        kept = np.sort(kept[frequencies[kept] >= 2])
        counts, words = counts[:, kept], words[kept]
    column = FeatureColumn(name, "text", len(words), tuple(words))
    return EncodedColumn(column, counts) if len(words) else None


def embed_text(name: str, cells: list[str], encoder: str) -> EncodedColumn:
    if (directory := Path(encoder).expanduser()).is_dir():  # `predict` may run elsewhere.
        encoder = str(directory.resolve())
    # Sorted, since a text's rounding depends on its batch, and the row order must not matter.
    distinct = {cell: index for index, cell in enumerate(sorted(set(cells)))}
    vectors = load_encoder(encoder).encode(list(distinct), show_progress_bar=True)
    column = FeatureColumn(name, "embedding", vectors.shape[1], encoder=encoder)
    return EncodedColumn(column, vectors.astype(np.float32)[[distinct[cell] for cell in cells]])


@cache
def load_encoder(encoder: str) -> Any:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise UsageError("--text-encoder needs: pip install 'gnn-harness[text]'") from error
    try:
        return SentenceTransformer(encoder)
    except Exception as error:  # The hub client and the model loaders share no base class.
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot load the text encoder {encoder}: {reason}") from error

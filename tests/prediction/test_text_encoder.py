"""With the real model, which is downloaded into the Hugging Face cache once."""

import pandas as pd
import pytest

from harness import UsageError, predict
from harness.data.importing.text import load_encoder
from tests.prediction.models import imported, train

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = {
    "animal": "dog cat horse rabbit tiger sheep wolf goat lion zebra",
    "food": "pizza bread soup salad cheese pasta cake rice burger sandwich",
}


def test_embeddings_classify_words_that_training_never_saw(path, tmp_path):
    pytest.importorskip("sentence_transformers")
    try:
        load_encoder(ENCODER)
    except UsageError as error:
        pytest.skip(str(error))
    rows = [(f"a {word}", topic) for topic, words in TOPICS.items() for word in words.split()]
    nodes = pd.DataFrame(rows, columns=["name", "label"]).rename_axis("id").reset_index()
    edges = pd.DataFrame({"source": [0], "target": [1]})
    graph = imported(tmp_path / "old", nodes, edges, text_encoder=ENCODER)
    assert graph.features.shape == (20, 384)
    train(path, graph, "mlp", epochs=30, hidden=32)
    # The new graph is imported without the option: the model names its encoder.
    new = pd.DataFrame({"id": [0, 1], "name": ["an elephant", "some noodles"]})
    frame = predict(path, imported(tmp_path / "new", new, edges, no_labels=True))
    assert frame["class"].tolist() == ["animal", "food"]
    with pytest.raises(UsageError, match="cannot load the text encoder"):
        imported(tmp_path / "bad", nodes, edges, text_encoder=str(tmp_path))

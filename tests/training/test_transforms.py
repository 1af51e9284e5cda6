import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.feature_extraction.text import TfidfVectorizer

from harness.data import Dataset, import_graph
from harness.data.columns import create_matrix_column
from harness.training.transforms import fit_column_transforms
from tests.data.helpers import dense

ROWS = np.arange(200)
IS_TRAIN = ROWS < 100
YEAR = 2000.0 + ROWS % 9


def build(tmp_path, **columns):
    nodes = pd.DataFrame({"id": ROWS, **columns, "label": ROWS % 2})
    return import_graph(tmp_path / "g", nodes=nodes, edges=pd.DataFrame([[0, 1]])).dataset


def transform_features(graph):
    fitted = fit_column_transforms(graph.features, graph.feature_columns, IS_TRAIN, None)
    return dense(fitted.transform(graph.features))


def standardise(values):
    return pytest.approx((values - values.mean()) / values.std(), abs=1e-4)


def test_numbers_are_centred_beside_a_wide_category(tmp_path):
    graph = build(tmp_path, year=YEAR, city=[f"c{row % 31}" for row in ROWS])
    x = transform_features(graph)
    assert sp.issparse(graph.features) and x[:, 0] == standardise(YEAR)
    assert x[:, 1:].sum(axis=1).tolist() == [1] * 200


@pytest.mark.parametrize("width", [30, 150])
def test_numbers_are_centred_within_a_sparse_matrix(width):
    x = sp.csr_array(np.column_stack([np.eye(width)[ROWS % width], YEAR]), dtype=np.float32)
    fitted = fit_column_transforms(x, [create_matrix_column(width + 1)], IS_TRAIN, None)
    assert dense(fitted.transform(x))[:, -1] == standardise(YEAR) and not fitted.bag_of_words


def test_missing_numbers_get_the_training_mean():
    values = np.where(ROWS % 10 == 0, np.nan, ROWS)
    graph = Dataset.from_arrays("g", x=values, y=ROWS % 2, edge_index=[])
    x = transform_features(graph)
    assert x[:, 0] == standardise(np.nan_to_num(values, nan=np.nanmean(values[:100])))
    assert x[:, 1].tolist() == np.isnan(values).tolist()


def test_text_gets_scikit_learns_tf_idf(tmp_path):
    text = [f"Word{row % 7} word{row % 13}, word{row % 5} only{row}" for row in ROWS]
    expected = TfidfVectorizer(min_df=2).fit_transform(text).toarray()
    assert transform_features(build(tmp_path, text=text)) == pytest.approx(expected, abs=1e-6)


def test_held_out_rows_do_not_change_an_inductive_transform(tmp_path):
    def fit(held_out):
        graph = build(
            tmp_path,
            size=np.where(IS_TRAIN, ROWS % 7, np.nan if held_out == "new" else 50),
            city=np.where(IS_TRAIN, [f"c{row % 3}" for row in ROWS], held_out),
            text=[f"a b c{row % 11} d{row}" if row < 100 else f"{held_out} d1" for row in ROWS],
        )
        x = graph.features[:100]
        return dense(fit_column_transforms(x, graph.columns, IS_TRAIN[:100], None).transform(x))

    np.testing.assert_array_equal(fit("new"), fit("c1"))

"""Ordinary columns become features, as the type that they hold."""

import numpy as np
import pandas as pd
import pytest

from harness.data.columns import restore_numbers
from harness.errors import UsageError
from tests.data.helpers import dense

NAN = np.nan
DAY = 86_400


@pytest.fixture
def run(import_files):
    def run(cells, name="f", sep=",", **options):
        nodes = pd.DataFrame({"id": range(len(cells)), name: cells})
        nodes = nodes.assign(label=np.arange(len(cells)) % 2).to_csv(index=False, sep=sep)
        return import_files(nodes=nodes, edges="source,target\n0,1\n", **options).dataset

    return run


def restore(graph):
    return restore_numbers(graph.features, graph.columns[0]).squeeze()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5", "NA", "", "#DIV/0!", " 2 "], [1.5, NAN, NAN, NAN, 2]),
        (["TRUE", "false", ""], [1, 0, NAN]),
        (["1,234.5", "12", "1,000,000"], [1234.5, 12, 1e6]),
        (["1.234,5", "0,25", "1\u00a0000"], [1234.5, 0.25, 1000]),
        (["−2", "(3)", "4-", "１２"], [-2, -3, -4, 12]),
        (["$1,200.50", "-$3", "7"], [1200.5, -3, 7]),
        (["12 kg", "3.5 kg"], [12, 3.5]),
        (["12%", "5%"], [12, 5]),
        (["[1, 2.5]", "", "[3. 4.]"], [[1, 2.5], [NAN, NAN], [3, 4]]),
        (["-0.5, 1.5, 2", "0.25, 1, 3"], [[-0.5, 1.5, 2], [0.25, 1, 3]]),
        (["1700000000", "1700000001", "1700000031"], [1700000000, 1700000001, 1700000031]),
        (["1970-01-03", "", "1970-01-01T06:00:00+06:00"], [2 * DAY, NAN, 0]),
        (["13/01/1970", "02/01/1970"], [12 * DAY, DAY]),
        (["1/13/1970", "1/2/1970"], [12 * DAY, DAY]),
        (["1/13/1970 1:00 PM", "1/2/1970 12:00 AM"], [12 * DAY + 13 * 3600, DAY]),
        (["02.01.1970", "03.01.1970"], [DAY, 2 * DAY]),
        (["2 Jan 1970", "1 Feb 1970"], [DAY, 31 * DAY]),
        (["1970/01/02", "1970/02/01"], [DAY, 31 * DAY]),
    ],
)
def test_cells_are_read_as_numbers(run, cells, expected):
    graph = run(cells)
    np.testing.assert_array_equal(restore(graph), expected)
    assert np.isfinite(dense(graph.features)).all()
    assert graph.features.shape[1] == np.size(expected[0]) + np.isnan(expected).any()


@pytest.mark.parametrize("unit", [1e300, 1e-300])
def test_extreme_magnitudes_survive(run, unit):
    values = np.array([1, 2, -3]) * unit
    np.testing.assert_allclose(restore(run(values)), values, rtol=1e-6)


@pytest.mark.parametrize(
    ("cells", "option", "expected"),
    [
        (["1,500", "2,250"], {"decimal": "."}, [1500, 2250]),
        (["1,500", "2,250"], {"decimal": ","}, [1.5, 2.25]),
        (["01/02/1970", "01/03/1970"], {"date_format": "%m/%d/%Y"}, [DAY, 2 * DAY]),
        (["1", "2", "about 3"], {"numeric_column": "f"}, [1, 2, NAN]),
        (["1 kg", "2", "3"], {"numeric_column": "f"}, [NAN, 2, 3]),
    ],
)
def test_ambiguous_cells_need_an_option(run, cells, option, expected):
    with pytest.raises(UsageError, match="--" + next(iter(option)).replace("_", "-")):
        run(cells)
    np.testing.assert_array_equal(restore(run(cells, **option)), expected)


@pytest.mark.parametrize("cells", [["[0.5, 1]", "[2, 3]", "[1, 2, 3]"], ["[1. 2. ... 3.]"] * 2])
def test_damaged_vectors_are_refused(run, cells):
    with pytest.raises(UsageError, match=r"expected a .*vector"):
        run(cells)


SIXTY = np.arange(60)


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("glycemic_index", SIXTY % 45 + 30, "numbers"),
        ("ph_id", SIXTY / 7, "numbers"),
        ("index", SIXTY / 7, "numbers"),
        ("zip", 10115 + SIXTY % 7, "categories"),
        ("area", ["007", "010", "120"] * 20, "categories"),
        ("department_id", SIXTY % 7, "categories"),
        ("country", ["NA", "DE", "FR"] * 20, "categories"),
        ("merchant", [f"m{row % 301}" for row in range(1000)], "categories"),
        ("bio", [f"word{row % 7} and word{row % 11} too" for row in SIXTY], "text"),
        ("title", [f"中{chr(0x4E10 + row)}国" for row in SIXTY], "text"),
        ("tags", ["a|b", "b", "c|a"] * 20, "text"),
        ("ownerId", SIXTY * 13, "structure"),
        ("serial", [f"X{row}" for row in SIXTY], "structure"),
        ("row", SIXTY + 1, "structure"),
        ("label_name", ["even", "odd"] * 30, "structure"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_type_follows_from_the_cells(run, name, cells, kind):
    assert run(cells, name).columns[0].kind == kind


@pytest.mark.parametrize(
    ("option", "kind"),
    [("numeric_column", "numbers"), ("categorical_column", "categories"), ("text_column", "text")],
)
def test_any_type_can_be_overridden(run, option, kind):
    assert run(SIXTY % 40, "user_id", **{option: "user_id"}).columns[0].kind == kind


def test_spellings_of_a_category_are_merged(run):
    assert run(["Red", "red", "red ", "blue", ""]).columns[0].values == ("blue", "red")

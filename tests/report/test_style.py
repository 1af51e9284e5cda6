import io
from collections import Counter

import matplotlib as mpl
import pytest
from matplotlib.figure import Figure
from PIL import Image

from harness.plugin.registry import Registry
from harness.report.style import assign_styles, escape_text, get_style, save_figure, use_paper_style


@pytest.mark.parametrize("task", ["node", "link"])
def test_any_sixteen_methods_have_distinct_colours_and_all_have_distinct_styles(task):
    names = list(Registry(task=task).methods)
    for start in range(len(names)):
        styles = assign_styles((name, name) for name in (names * 2)[start : start + 16])
        assert len({each.colour for each in styles.values()}) == 16
    styles = assign_styles((name, name) for name in names)
    assert len({(each.colour, each.marker) for each in styles.values()}) == len(names)


def test_a_method_keeps_its_style_among_others_that_do_not_collide():
    alone = assign_styles([("mine", "mine")])["mine"]
    assert assign_styles([("gcn", "gcn"), ("sgc", "sgc"), ("mine", "mine")])["mine"] == alone


def test_variants_share_a_colour_and_differ_in_both_marker_and_line():
    variants = assign_styles(("mine", f"mine (k={k})") for k in range(6)).values()
    assert {each.colour for each in variants} == {get_style("mine").colour}
    assert len({each.fill for each in variants}) == len({each.dash for each in variants}) == 6


def test_many_plugins_share_the_colours_evenly_and_are_told_apart():
    chosen = assign_styles((f"m{n}", f"m{n}") for n in range(60))
    assert len({(each.colour, each.marker) for each in chosen.values()}) == 60
    assert max(Counter(each.colour for each in chosen.values()).values()) == 4


@use_paper_style()
def build_figure(name):
    figure = Figure(figsize=(3, 2))
    axes = figure.subplots()
    axes.plot([1, 2], label=escape_text(name), **get_style(name).line)
    axes.legend()
    return figure


@pytest.mark.parametrize("name", ["_hidden", "$x^2$", r"$\nosuch{$", r"a\$b$"])
def test_names_stay_text_in_a_legend(name):
    svg = io.StringIO()
    with mpl.rc_context({"svg.fonttype": "none"}):
        build_figure(name).savefig(svg, format="svg")
    assert f"{name}</text>" in svg.getvalue()


def test_saved_files_repeat_and_keep_the_colour(tmp_path):
    pdf, png = save_figure(build_figure("gcn"), tmp_path / "a.b")
    again = save_figure(build_figure("gcn"), tmp_path / "again")
    assert (pdf.name, png.name) == ("a.b.pdf", "a.b.png")
    assert [pdf.read_bytes(), png.read_bytes()] == [path.read_bytes() for path in again]
    assert b"CreationDate" not in pdf.read_bytes()
    assert b"Type3" not in pdf.read_bytes()
    colours = {colour for _, colour in Image.open(png).convert("RGB").getcolors()}
    assert {(255, 255, 255), (0, 0, 0)} <= colours

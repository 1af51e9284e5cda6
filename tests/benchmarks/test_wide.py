"""What `tox -e wide` times."""

from typer.main import get_command

from benchmarks.wide import commands
from benchmarks.wide.graphs import FEATURES, HUB_SHARE, write_files
from harness import import_graph, load_dataset
from harness.cli import app


def test_every_command_is_timed_except_the_studies():
    timed = {line.split()[0] for line in commands.CALLS}
    assert timed | {"reproduce"} == set(get_command(app).commands)


def test_the_files_import_as_a_graph_with_hubs(tmp_path):
    files = write_files(2000, tmp_path / "files")
    given = {"edges": "edges.csv", "nodes": "nodes.csv", "features": "x.npy"}
    import_graph(tmp_path / "graph", **{role: files / name for role, name in given.items()})
    dataset = load_dataset(tmp_path / "graph")
    assert dataset.features.shape == (2000, FEATURES) and len(dataset.public.train) == 200
    assert dataset.indptr[1] > 0.7 * HUB_SHARE * 2000

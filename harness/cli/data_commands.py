"""The `info` and `import` commands."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.options import DataDir


def _file_option(text: str) -> typer.models.OptionInfo:
    return typer.Option(help=text, metavar="FILE")


def _column_option(text: str) -> typer.models.OptionInfo:
    return typer.Option(help=text, metavar="COL")


def _value_option(metavar: str, text: str) -> typer.models.OptionInfo:
    return typer.Option(help=text, metavar=metavar)


def info_command(
    dataset: Annotated[str, typer.Argument(help="A data set's name, or an imported directory.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    data_dir: DataDir = None,
) -> None:
    """Describe a data set: its size, degrees, classes, homophily and split."""
    from harness.data import compute_facts

    facts = compute_facts(dataset, data_dir)
    if as_json:
        typer.echo(json.dumps(facts, indent=2))
        return
    for name, value in facts.items():
        if value is not None:
            typer.echo(f"{name.replace('_', ' '):<16} {_format_value(value)}")


def import_command(
    context: typer.Context,
    out: Annotated[Path, typer.Argument(help="The directory to write.")],
    edges: Annotated[Path | None, _file_option("A table, or a file in an --edge-format.")] = None,
    nodes: Annotated[
        Path | None, _file_option("Table with a row a node: id, features, label.")
    ] = None,
    features: Annotated[
        Path | None, _file_option("More features: a table, matrix or .json.")
    ] = None,
    labels: Annotated[Path | None, _file_option("The labels: a table, matrix or .json.")] = None,
    arrays: Annotated[
        Path | None, _file_option("The whole graph: .npz, or GraphSAINT's layout.")
    ] = None,
    id: Annotated[
        str | None, _column_option("Node id column, by name or by number from 1.")
    ] = None,
    label: Annotated[
        str | None, _column_option("Label column, or 0/1 columns as a,b or 'tag_*'.")
    ] = None,
    source: Annotated[str | None, _column_option("Column of an edge's first endpoint.")] = None,
    target: Annotated[str | None, _column_option("Column of an edge's second endpoint.")] = None,
    split_column: Annotated[str | None, _column_option("Column of train, valid and test.")] = None,
    time_column: Annotated[
        str | None, _column_option("Split the nodes or the edges by this date or number.")
    ] = None,
    ignore: Annotated[
        list[str] | None, _column_option("Node column to leave out; repeatable.")
    ] = None,
    numeric_column: Annotated[
        list[str] | None, _column_option("Read as numbers; repeatable.")
    ] = None,
    categorical_column: Annotated[
        list[str] | None, _column_option("Read as categories; repeatable.")
    ] = None,
    text_column: Annotated[list[str] | None, _column_option("Read as text; repeatable.")] = None,
    text_encoder: Annotated[
        str | None, _value_option("MODEL", "A sentence-transformers model, instead of TF-IDF.")
    ] = None,
    no_labels: Annotated[bool, typer.Option("--no-labels", help="There is no label.")] = False,
    missing_label: Annotated[
        list[str] | None,
        _value_option("VALUE", "A label that means unlabelled, or ''; repeatable."),
    ] = None,
    label_separator: Annotated[
        str | None, _value_option("TEXT", "What separates the labels in a cell, or ''.")
    ] = None,
    multilabel: Annotated[
        bool, typer.Option("--multilabel", help="A node may have several labels.")
    ] = False,
    edge_format: Annotated[
        str | None,
        _value_option(
            "F",
            "table (with a header), edge-list (without), adjacency-list, adjacency-matrix, "
            "edge-index, matrix-market, graphml, gexf or node-link.",
        ),
    ] = None,
    unlisted_nodes: Annotated[
        str | None, _value_option("add|drop", "What to do with ids that the node table lacks.")
    ] = None,
    decimal: Annotated[str | None, _value_option("MARK", "The decimal mark: . or ,")] = None,
    date_format: Annotated[str | None, _value_option("FORMAT", "Such as %d/%m/%Y.")] = None,
    synthetic: Annotated[bool, typer.Option("--synthetic", help="Mark it as generated.")] = False,
) -> None:
    """Turn your own graph into a directory that --dataset accepts."""
    from harness.data import import_graph, list_catalogue

    # The options are the arguments of import_graph, which has the defaults of those not given.
    given = {name: value for name, value in context.params.items() if value not in (None, (), [])}
    imported = import_graph(**given)
    graph = imported.dataset
    # A bare name is the built-in one.
    directory = f"./{out}" if str(out) in list_catalogue() else str(out)
    typer.echo("\n".join(imported.notes))
    typer.echo(
        f"Wrote {directory}: {graph.num_nodes:,} nodes, {graph.num_edges:,} edges, "
        f"{graph.features.shape[1]:,} features, {graph.num_classes:,} classes"
        + (" (synthetic)" if synthetic else "")
    )
    command = "run" if graph.num_classes > 1 else "predict MODEL"
    typer.echo(f"Next: gnn-harness {command} --dataset {shlex.quote(directory)}")


def _format_value(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)

"""The `predict` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli.options import DataDir, Plugins


def predict_command(
    model: Annotated[Path, Argument(help="A saved model, or a results directory for its best.")],
    dataset: Annotated[str, Option(metavar="D", help="A name or an imported directory.")],
    output: Annotated[str, Option(help="classes, probabilities, embeddings or links.")] = "classes",
    method: Annotated[str | None, Option(metavar="M", help="Only this method's models.")] = None,
    top_k: Annotated[
        int | None, Option(metavar="K", help="For links: new neighbours of each node; 10.")
    ] = None,
    node: Annotated[
        list[str] | None, Option(metavar="ID", help="For links: only this node's; repeatable.")
    ] = None,
    plugin: Plugins = None,
    data_dir: DataDir = None,
    device: Annotated[str, Option(metavar="auto|cpu|cuda", help="Where to compute.")] = "auto",
) -> None:
    """Print a saved model's predictions for every node, as CSV."""
    from harness.prediction import predict
    from harness.report import to_csv

    frame = predict(
        model,
        dataset,
        output,
        method=method,
        top_k=top_k,
        nodes=node or None,
        plugins=plugin or (),
        data_dir=data_dir,
        device=device,
    )
    print(to_csv(frame), end="")

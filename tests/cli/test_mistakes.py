import sys

import pytest

from harness.cli import main


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--method grapsage", ["'grapsage'", "'graphsage'"]),
        ("--method graphsage:fanout=5", ["'fanout'", "'fanouts'"]),
        ("--method graphsage:aggregator=lstn", ["'lstn'", "'lstm'"]),
        ("--method graphsage:fanouts=10/0", ["fanouts=0", "least is 1"]),
        ("--method graphsage:fanouts=10,5", ["'5'", "15/10/5"]),
        ("--method graphsage:fanouts=15/10/5", ["3 values", "--layers 3"]),
        ("--method sgc:k=two", ["k must be a whole number", "'two'"]),
        ("--dataset corra", ["'corra'", "'cora'"]),
        ("--dataset demo --dataset pubmd", ["'pubmd'", "'pubmed'"]),
        ("--split ful", ["'ful'", "'full'"]),
        ("--metric acuracy", ["'acuracy'", "'accuracy'"]),
        ("--layer sag", ["'sag'", "'sage'"]),
        ("--norm btach", ["'btach'", "'batch'"]),
        ("--device gpu", ["'gpu'"]),
        ("--device cuda", ["CUDA"]),
        ("--dropout 1", ["dropout=1", "below 1"]),
        ("--lr nan", ["lr must be a number"]),
        ("--epochs 0", ["epochs=0", "least is 1"]),
        ("--epochs many", ["--epochs", "integer"]),
        ("--epoch 3", ["--epoch", "--epochs"]),
        ("--seeds 0", ["seeds=0"]),
        ("--seeds 1000000000", ["limit is 100,000 runs"]),
        ("--layer gcn --layer sag", ["'sag'", "'sage'"]),
        ("--threads 0", ["threads=0"]),
        ("--timeout 0", ["timeout=0"]),
        ("--plugin absent.py", ["absent.py"]),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["gnn-harness", "run", *arguments.split()])
    with pytest.raises(SystemExit) as stop:
        main()
    out, error = capsys.readouterr()
    assert (stop.value.code, out, error.count("\n")) == (2, "", 1)
    assert all(word in error for word in words), error
    assert list(tmp_path.iterdir()) == []

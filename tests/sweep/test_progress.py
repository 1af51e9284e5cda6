from types import SimpleNamespace

from harness.sweep import progress


def test_a_log_gets_an_estimate_now_and_then_during_a_long_run(monkeypatch, capsys):
    now = [0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    run = SimpleNamespace(dataset="demo", method="gcn", seed=0)
    with progress.ProgressDisplay(2, enabled=True) as display:
        spec = SimpleNamespace(identity=run, synthetic=True)
        for now[0], fraction in (0, 0.0), (31, 0.0), (40, 0.1), (80, 0.25):
            display.update_run(spec, fraction)
    assert capsys.readouterr().err.strip().splitlines() == [
        "[1/2] demo (synthetic), gcn, seed 0: preparing after 31 s",
        "[1/2] demo (synthetic), gcn, seed 0: 25%, about 240 s left",
    ]

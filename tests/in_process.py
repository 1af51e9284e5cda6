"""Runs without a fork server, for tests that make many small sweeps."""

from harness.sweep.executor import Executor
from harness.sweep.machine import choose_hardware


class InProcess(Executor):
    """Keeps the specs that it ran. `outcome` may be replaced, to plant a fault."""

    def __init__(self, monkeypatch):
        self.jobs = []
        # The memory meter collects before each run, which takes longer than these runs do.
        monkeypatch.setattr("gc.collect", lambda *_: 0)
        monkeypatch.setattr("harness.sweep.runner.open_executor", lambda **options: self)

    def list_hardware(self):
        return [choose_hardware("cpu", None)]

    def poll_workers(self):
        return []

    def outcome(self, spec):
        return spec.execute(lambda fraction: None)

    def run(self, specs, on_progress=lambda *_: None):
        for spec in specs:
            on_progress(spec, 0)
            outcome = self.outcome(spec)
            self.jobs.append(spec)
            yield spec, outcome

    def close(self):
        pass

    @property
    def trials(self):
        return [spec for spec in self.jobs if spec.validation_only]

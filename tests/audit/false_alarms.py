"""Counts false alarms on correct plugins: python -m tests.audit.false_alarms SEEDS METHOD..."""

import sys
from collections import Counter

from harness.audit.api import DRAWS, FALSE_ALARM_RATE
from harness.audit.config import MethodConfig
from harness.audit.verdict import compute_verdict
from harness.plugin.registry import Registry


def count_verdicts(spec, seeds, draws=DRAWS):
    """Each seed spends the whole false-alarm rate on this one method."""
    [method] = Registry().select([spec])
    configs = (MethodConfig(method, seed=seed) for seed in range(seeds))
    return Counter(compute_verdict(config, FALSE_ALARM_RATE, draws).name for config in configs)


if __name__ == "__main__":
    for spec in sys.argv[2:]:
        print(spec, dict(count_verdicts(spec, int(sys.argv[1]))), flush=True)

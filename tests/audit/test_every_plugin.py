"""Properties of every registered plugin, on generated synthetic graphs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.audit.api import FALSE_ALARM_RATE
from harness.audit.config import MethodConfig
from harness.audit.conformance import check_coverage, check_inference, check_seeding, check_training
from harness.audit.downscale_settings import downscale_settings
from harness.audit.graphs import IRREGULAR, GraphCase
from harness.audit.verdict import create_trials
from harness.plugin.method import trains_network
from harness.plugin.registry import Registry
from harness.training.protocol import Protocol
from tests.audit import planted

METHODS = [kind() for kind in Registry().methods.values() if trains_network(kind)]
CONFIGS = [
    MethodConfig(method).with_settings(given)
    for method in METHODS
    for given in [{}, *method.audit_settings]
]


@st.composite
def generate_cases(draw):
    nodes = draw(st.integers(2, 14))
    node = st.integers(0, nodes - 1)
    edges = draw(st.lists(st.tuples(node, node), max_size=3 * nodes))
    hub = [(0, other) for other in range(draw(node))]
    return GraphCase("generated", nodes, edges + hub, sorted(draw(st.sets(node, min_size=1))))


def check_claim(config, case):
    claim = config.configure_method().claim
    blocks, forward = create_trials(
        downscale_settings(config, case.create_task()), case, FALSE_ALARM_RATE
    )
    forward.round_size = 125
    for trial in (blocks, forward):
        trial.draw_statistics(8)
        assert not (claim == "exact" and trial.deviations)
        if trial.deviations:
            trial.run_round()
            trial.run_round()
        assert trial.find_bias() is None
    assert forward.find_fresh_history_error(4) is None


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.label)
@settings(max_examples=6)
@given(
    case=generate_cases(),
    seed=st.integers(0, 2**31),
    layers=st.integers(2, 3),
)
def test_it_conforms(config, case, seed, layers):
    config = MethodConfig(config.method, Protocol(layers=layers), seed)
    for check in (check_training, check_coverage, check_seeding, check_inference):
        check(config, case)


@pytest.mark.parametrize(
    "config",
    [config for config in CONFIGS if config.configure_method().claim != "biased"],
    ids=lambda config: config.label,
)
@settings(max_examples=4)
@given(case=generate_cases(), seed=st.integers(0, 2**31))
def test_its_claim_is_not_refuted(config, case, seed):
    check_claim(MethodConfig(config.method, seed=seed), case)


@pytest.mark.parametrize("kind", [planted.NoFactor, planted.NoisyHistory, planted.NotExact])
def test_the_property_fails_for_a_planted_fault(kind):
    with pytest.raises(AssertionError):
        check_claim(MethodConfig(kind()), IRREGULAR)

"""Each method's step under the shared loop, at its default settings: sampling and training."""

from itertools import chain, count, islice

import pytest

from tests.trainers import METHODS, REGISTRY, create_trainer, flatten_weights

AGGREGATORS = [f"graphsage:aggregator={name}" for name in ("max", "pool", "lstm")]


@pytest.mark.parametrize("spec", METHODS + AGGREGATORS)
def test_step(benchmark, dataset, timed, spec):
    trainer = create_trainer(
        REGISTRY.select([spec])[0], dataset, hidden=128 if timed else 8, dropout=0.5
    )
    make_one_step_epochs(trainer.method)
    trainer.train_epoch()  # which fills any history
    before = flatten_weights(trainer)
    benchmark(trainer.train_epoch)
    assert not flatten_weights(trainer).equal(before)


def make_one_step_epochs(method):
    epoch, stream = method.batches, None

    def next_batch(targets, rng):
        nonlocal stream
        stream = stream or chain.from_iterable(epoch(targets.clone(), rng) for _ in count())
        return islice(stream, 1)

    method.batches = next_batch

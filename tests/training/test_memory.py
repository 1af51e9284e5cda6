import mmap

import numpy as np
import pytest

from harness import GCNLayer
from harness.training.experiment import measure_run
from harness.training.memory import LinuxGauge, PeakTracker, PollingGauge
from tests.trainers import arrange_run, plugin


def allocate_resident(mib):
    """Directly from the system, so that no allocator can reuse or keep it."""
    block = mmap.mmap(-1, mib * 2**20)
    np.frombuffer(block, np.uint8)[:] = 1
    return block


@pytest.mark.parametrize("gauge_class", [LinuxGauge, PollingGauge])
def test_a_tracker_sees_a_known_allocation_and_nothing_from_before(gauge_class):
    with allocate_resident(32):
        allocate_resident(128).close()
        tracker = PeakTracker(gauge := gauge_class(), subtracts_baseline=True)
        with allocate_resident(64):
            assert tracker.get_peaks_mib()[0] == pytest.approx(64, abs=8)
    if gauge_class is PollingGauge:
        gauge.stopped.set()


@pytest.mark.parametrize("retains", [False, True])
def test_the_training_peak_is_that_of_any_step_and_excludes_evaluation(retains):
    class Allocating(GCNLayer):
        num_steps, retained = 0, None

        def forward(self, h, hop):
            self.num_steps += self.training
            if self.training and self.num_steps == 4:
                allocate_resident(40).close()
            if not self.training and self.num_steps == 1:
                block = allocate_resident(120)
                self.retained = block if retains else block.close()
            return super().forward(h, hop)

    method = plugin(network=lambda self, widths: [Allocating(5, 3)])
    result = measure_run(*arrange_run(method, epochs=5), 0, lambda fraction: None).result
    assert result.train_host_mib == pytest.approx(40, abs=8)
    assert result.peak_host_mib == pytest.approx(160 if retains else 120, abs=8)

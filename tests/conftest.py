import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Each takes over 20 s. They run only with `-m slow`, which keeps CI under 20 minutes.
SLOW_TESTS = {
    "test_a_correct_plugin_is_consistent_and_says_what_it_could_have_seen[BuiltInWidth]",
    "test_a_correct_plugin_is_consistent_and_says_what_it_could_have_seen[ControlVariate]",
    "test_a_fault_in_the_blocks_is_shown_at_an_entry[ReversedDraw]",
    "test_a_killed_caller_frees_its_worker_and_a_lost_scheduler_is_one_message",
    "test_a_killed_fork_server_takes_its_run_along_and_is_replaced",
    "test_a_stopped_sweep_leaves_no_process_and_the_same_command_finishes_it[SIGKILL]",
    "test_every_family_learns_facebook_whatever_the_units_of_its_columns",
    "test_the_command_finishes_a_killed_search",
    "test_the_product_is_measured_once",
    "test_two_sweeps_share_a_directory_and_skip_what_the_other_has_finished",
    "test_workers_without_a_shared_disk_get_the_graph_and_the_plugin",
}


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GNN_HARNESS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_configure(config):
    config.addinivalue_line("markers", "real_data: needs the raw files in GNN_HARNESS_DATA")
    config.addinivalue_line("markers", "slow: left out by default")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.name in SLOW_TESTS:
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_data") and not os.environ.get("GNN_HARNESS_DATA"):
        pytest.skip("GNN_HARNESS_DATA is not set")

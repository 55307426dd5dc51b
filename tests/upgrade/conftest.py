"""Each installation is restored once per test run. Tests assert on what was observed in it."""

import fcntl
import os
import pickle
import traceback

import pytest

from tests.upgrade import observations
from tests.upgrade.recording import list_recordings


@pytest.fixture(scope="session", params=list_recordings(), ids=lambda recording: recording.version)
def recording(request):
    return request.param


@pytest.fixture(scope="session")
def observe_once(request, tmp_path_factory):
    """Return a function that calls `observe(recording, directory, new_database)` once across all xdist workers."""
    base_directory = tmp_path_factory.getbasetemp()
    shared_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory

    def get_observations(observe, recording):
        directory = shared_directory / f"{observe.__name__}-{recording.version}"
        directory.mkdir(exist_ok=True)
        result_file = directory / "result.pickle"
        with (directory / "lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if not result_file.exists():
                try:
                    outcome = observe(recording, directory, request.getfixturevalue("create_database")), None
                except Exception:
                    outcome = None, traceback.format_exc()
                result_file.write_bytes(pickle.dumps(outcome))
        result, error = pickle.loads(result_file.read_bytes())
        if error:
            pytest.fail(f"{observe.__name__} failed. The server's log is in {directory}.\n{error}", pytrace=False)
        return result

    return get_observations


@pytest.fixture(scope="session")
def migration(observe_once, recording):
    return observe_once(observations.observe_migration, recording)


@pytest.fixture(scope="session")
def continuation(observe_once, recording):
    return observe_once(observations.observe_continuation, recording)


@pytest.fixture(scope="session")
def reindex(observe_once, recording):
    return observe_once(observations.observe_reindex, recording)

import pytest

from tests.live.harness import REQUIRED_VARIABLES, create_temporary_project, format_missing_variables


@pytest.fixture(scope="module")
def live_project():
    if message := format_missing_variables(REQUIRED_VARIABLES):
        pytest.exit(message, pytest.ExitCode.USAGE_ERROR)  # a run that checked nothing must not exit with 0
    with create_temporary_project() as project:
        yield project

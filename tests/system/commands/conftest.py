import pytest


@pytest.fixture(autouse=True)
def use_shared_clock(shared_clock):
    """Activate `shared_clock` before `system` is created, for every test in this directory."""

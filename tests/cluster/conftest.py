"""Fixtures that start one cluster for all tests, and confine a test's traffic to the cluster's network namespace."""

import pytest

from tests.cluster import cluster, images


@pytest.fixture(scope="session")
def running_cluster():
    with cluster.run_cluster():
        images.build_pause_image()
        yield


@pytest.fixture
def cluster_network(running_cluster):
    with cluster.enter_network():
        yield

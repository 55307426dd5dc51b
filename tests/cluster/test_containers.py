"""The container sandbox passes the conformance suite with Podman, on the image that pods use."""

import pytest

from kit_worker.sandbox import SandboxSettings
from kit_worker.sandbox.backends.factory import create_sandbox_backend
from tests.cluster import images, podman
from tests.support.sandbox_conformance import SandboxConformanceSuite

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def image(running_cluster):
    return podman.load_image(images.build_sandbox_image())


class TestConformance(SandboxConformanceSuite):
    @pytest.fixture
    def settings(self, image, cluster_network):
        return SandboxSettings(
            sandbox="container", sandbox_image=image, sandbox_engine=str(podman.write_wrapper_script())
        )

    @pytest.fixture
    def backend(self, settings, tmp_path):
        return create_sandbox_backend(settings, tmp_path)

"""The container backend. Its conformance tests need an engine, and KIT_TEST_IMAGE with python3 and bash."""

import os

import pytest

from kit_worker.sandbox import SandboxSettings
from kit_worker.sandbox.backends.factory import create_sandbox_backend
from kit_worker.sandbox.interface import SandboxError, SandboxSpec
from tests.support.sandbox_conformance import SandboxConformanceSuite

IMAGE = os.environ.get("KIT_TEST_IMAGE")


@pytest.mark.slow
@pytest.mark.skipif(not IMAGE, reason="KIT_TEST_IMAGE is not set")
class TestContainer(SandboxConformanceSuite):
    @pytest.fixture
    def settings(self):
        return SandboxSettings(sandbox="container", sandbox_image=IMAGE)

    @pytest.fixture
    def backend(self, settings, tmp_path):
        return create_sandbox_backend(settings, tmp_path)


@pytest.mark.parametrize(
    ("image", "expected_error"),
    [
        ("--privileged", "not a valid image name"),
        ("oci-archive:image.tar", "not a valid image name"),
        ("a b", "not a valid image name"),
        ("registry.example:5000/group/image:1.0", "needs no-such-engine, which is not installed"),
    ],
)
async def test_error_names_an_invalid_image_or_a_missing_engine(tmp_path, image, expected_error):
    backend = create_sandbox_backend(SandboxSettings(sandbox="container", sandbox_engine="no-such-engine"), tmp_path)
    with pytest.raises(SandboxError, match=expected_error):
        async with backend.open_stream("lane", SandboxSpec(image=image)):
            pass

"""Runs Podman inside the test cluster's namespaces."""

import shlex
from functools import cache

from tests.cluster import cluster, images
from tests.cluster.cluster import ENVIRONMENT, STATE_DIRECTORY, TOOLS_DIRECTORY

_CONTAINERS_CONF = f"""
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
runtime = "/run/runc-with-tmp"
conmon_path = ["/run/conmon"]
helper_binaries_dir = ["{TOOLS_DIRECTORY}/debian/usr/lib/podman"]
image_copy_tmp_dir = "/run/tmp"
[network]
network_backend = "netavark"
network_config_dir = "/run/podman-networks"
"""
# runc fills a tmpfs by way of /tmp, which is read-only in the cluster, so it gets a private one. If the repository is
# under /tmp, that hides runc and the libseccomp in its RPATH, so the conda prefix is mounted again at the same path.
_RUNC_WRAPPER_SCRIPT = f"""#!/bin/sh
exec unshare --mount --propagation=slave sh -ec '
  mkdir -p /run/conda
  mount --bind "$0" /run/conda
  mount -t tmpfs none /tmp
  mkdir -p "$0"
  mount --bind /run/conda "$0"
  exec "$0/bin/runc" "$@"
' {shlex.quote(str(TOOLS_DIRECTORY / "conda"))} "$@"
"""


def _write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


@cache
def build_command():
    """Write Podman's configuration, and return the argv that runs Podman from inside the cluster's namespaces."""
    _write_script(STATE_DIRECTORY / "root/run/runc-with-tmp", _RUNC_WRAPPER_SCRIPT)
    (config_path := STATE_DIRECTORY / "containers.conf").write_text(_CONTAINERS_CONF)
    (storage_config_path := STATE_DIRECTORY / "storage.conf").write_text(
        '[storage]\ndriver = "overlay"\ngraphroot = "/var/lib/containers"\nrunroot = "/run/containers"\n'
    )
    variables = ENVIRONMENT | {
        "CONTAINERS_CONF": config_path,
        "CONTAINERS_STORAGE_CONF": storage_config_path,
        "LD_LIBRARY_PATH": ":".join(map(str, TOOLS_DIRECTORY.glob("debian/**/lib/*-linux-gnu"))),
        "TMPDIR": "/run/tmp",
    }
    env = ["env", *(f"{name}={value}" for name, value in variables.items())]
    # Podman gives conmon an empty environment, and conmon calls Podman again to clean up after a container.
    _write_script(STATE_DIRECTORY / "root/run/conmon", f'#!/bin/sh\nexec {shlex.join(env)} conmon "$@"\n')
    return *env, "podman"


def write_wrapper_script():
    """Write a `podman` executable that enters the cluster's namespaces first, and return its path."""
    return _write_script(
        STATE_DIRECTORY / "podman",
        f'#!/bin/sh\nexec {shlex.join([*cluster.build_nsenter_command(), *build_command()])} "$@"\n',
    )


def run_podman(*arguments):
    return cluster.run_command(*build_command(), *arguments)


def load_image(image):
    """Copy `image` from buildah's store to Podman's if it is missing there, and return its name."""
    if images.get_image_id(image) not in run_podman("images", "--quiet"):
        with images.export_archive(image) as archive:
            run_podman(
                "load",
                "--quiet",
                f"--signature-policy={images.IMAGE_STORE_DIRECTORY}/policy.json",
                f"--input={archive}",
            )
    return image

"""Builds the real Dockerfiles with no network and no registry, and loads the images into the test cluster.

KIT_TEST_SOURCE names a source directory to use instead of the working tree, such as an export of a commit.
"""

import hashlib
import os
import platform
import re
import shutil
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.cluster import cluster
from tests.cluster.cluster import ENVIRONMENT, REPOSITORY_ROOT, STATE_DIRECTORY, TOOLS_DIRECTORY

SOURCE_DIRECTORY = Path(os.environ.get("KIT_TEST_SOURCE", REPOSITORY_ROOT))
IMAGE_STORE_DIRECTORY = TOOLS_DIRECTORY / "images"
WHEEL_DIRECTORY = TOOLS_DIRECTORY / "wheels"
BASE_IMAGE = "localhost/base:test"
BASE_GLIBC_MINOR_VERSION = 41


def run_buildah(*arguments):
    """Run buildah and return its stdout. It runs in new namespaces, so it has no network and leaves no mounts."""
    IMAGE_STORE_DIRECTORY.mkdir(exist_ok=True)
    (IMAGE_STORE_DIRECTORY / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    (IMAGE_STORE_DIRECTORY / "containers.conf").write_text(
        f'[engine]\nhelper_binaries_dir = ["{TOOLS_DIRECTORY}/debian/usr/lib/podman"]\n'
    )
    mount_script = 'for path in /run /var/lib /var/cache; do mount -t tmpfs none $path; done; exec "$@"'
    storage_options = [f"--root={IMAGE_STORE_DIRECTORY}/layers", "--runroot=/run/buildah", "--storage-driver=overlay"]
    subcommand, *subcommand_arguments = map(str, arguments)
    policy_options = (
        [] if subcommand in ("images", "rmi") else [f"--signature-policy={IMAGE_STORE_DIRECTORY}/policy.json"]
    )
    result = subprocess.run(
        [
            "unshare",
            "--mount",
            "--net",
            "sh",
            "-ec",
            mount_script,
            "-",
            "buildah",
            *storage_options,
            subcommand,
            *policy_options,
            *subcommand_arguments,
        ],
        env=ENVIRONMENT
        | {"CONTAINERS_CONF": str(IMAGE_STORE_DIRECTORY / "containers.conf"), "TMPDIR": str(IMAGE_STORE_DIRECTORY)},
        text=True,
        capture_output=True,
    )
    if result.returncode:
        raise RuntimeError(f"buildah {subcommand} failed:\n{result.stdout[-3000:]}{result.stderr[-3000:]}")
    return result.stdout


def build_image(name, dockerfile, context, *options):
    image = f"localhost/{name}:test"
    limit_options = ["--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"]
    common_options = ["--isolation=chroot", "--pull=never", "--layers", "--format=docker", *limit_options]
    run_buildah("bud", *common_options, f"--tag={image}", f"--file={dockerfile}", *options, context)
    return image


def get_image_id(image):
    return run_buildah("images", "--quiet", image).strip()


@contextmanager
def export_archive(image):
    """Yield the path of a temporary docker-archive of `image`."""
    with TemporaryDirectory(dir=STATE_DIRECTORY) as directory:
        run_buildah("push", "--quiet", image, f"docker-archive:{directory}/image.tar:{image}")
        yield Path(directory, "image.tar")


def load_image(image):
    """Import `image` into the cluster's containerd, unless a running cluster has this build. Returns its name."""
    stamp_path = STATE_DIRECTORY / f"loaded-{get_image_id(image)}"
    if not stamp_path.exists():
        with export_archive(image) as path:
            cluster.run_command("ctr", "--namespace=k8s.io", "images", "import", path)
        stamp_path.touch()
    return image


def register_digest(image):
    """Return the manifest digest of the loaded `image`, and make containerd resolve it, as it would after a pull."""
    ctr = ["ctr", "--namespace=k8s.io", "images"]
    [digest] = re.findall(r"sha256:\w+", cluster.run_command(*ctr, "list", f"name=={image}"))
    cluster.run_command(*ctr, "tag", "--force", image, f"{image.partition(':')[0]}@{digest}")
    return digest


def _build_from_text(name, dockerfile_text, context, *options):
    dockerfile = TOOLS_DIRECTORY / f"{name}.Dockerfile"
    dockerfile.write_text(dockerfile_text)
    return build_image(name, dockerfile, context, *options)


@cache
def _build_base_image():
    if BASE_IMAGE not in run_buildah("images", "--format={{.Name}}:{{.Tag}}"):
        path = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        _build_from_text("base", f"FROM scratch\nCOPY . /\n{path}\n", TOOLS_DIRECTORY / "base")
    return BASE_IMAGE


@cache
def _build_language_image(language):
    """Build a substitute for the official `python` or `node` image: Debian 13 with `language` in /usr/local."""
    return _build_from_text(language, f"FROM {_build_base_image()}\nCOPY . /usr/local\n", TOOLS_DIRECTORY / language)


def _build_dockerfile(name, dockerfile, context, *options):
    """Build and load `deploy/<dockerfile>`, with the substitute for the Python image as its BASE."""
    base_option = f"--build-arg=BASE={_build_language_image('python')}"
    return load_image(build_image(name, SOURCE_DIRECTORY / "deploy" / dockerfile, context, base_option, *options))


def _download_wheels():
    """Download the locked dependencies once, and return the buildah options that install them offline."""
    uv = shutil.which("uv", path=f"{REPOSITORY_ROOT}/.tools/uv/bin:{os.environ['PATH']}")
    [uv_requirement] = re.findall(r"uv==\S+", (SOURCE_DIRECTORY / "deploy/Dockerfile").read_text())
    export = [uv, "export", "--frozen", "--no-dev", "--no-emit-project", "--no-annotate", "--no-header"]
    requirements = subprocess.check_output(export, cwd=SOURCE_DIRECTORY)
    stamp_path = WHEEL_DIRECTORY / hashlib.sha256(requirements + uv_requirement.encode()).hexdigest()
    if not stamp_path.exists():
        WHEEL_DIRECTORY.mkdir(exist_ok=True)
        (requirements_path := WHEEL_DIRECTORY / "requirements.txt").write_bytes(requirements)
        # pip runs on the image's interpreter, and selects wheels for the image's glibc instead of the host's.
        tags = [*(f"manylinux_2_{minor}" for minor in range(BASE_GLIBC_MINOR_VERSION, 4, -1)), "manylinux2014"]
        pip = [TOOLS_DIRECTORY / "python/bin/python3", "-m", "pip", "download", "-qq", f"--dest={WHEEL_DIRECTORY}"]
        pip += ["--only-binary=:all:", *(f"--platform={tag}_{platform.machine()}" for tag in tags)]
        subprocess.run([*pip, "--no-deps", f"--requirement={requirements_path}"], check=True)
        subprocess.run([*pip, "hatchling", uv_requirement], check=True)
        stamp_path.touch()
    return [f"--volume={WHEEL_DIRECTORY}:/wheels:ro", "--build-arg=INDEX=--no-index --find-links /wheels"]


@cache
def build_pause_image():
    dockerfile_text = 'FROM scratch\nCOPY catatonit /\nUSER 65535\nENTRYPOINT ["/catatonit", "-P"]\n'
    return load_image(_build_from_text("pause", dockerfile_text, TOOLS_DIRECTORY / "debian/usr/bin"))


@cache
def build_runtime_image():
    """Build only the stage of the product's image that a sandbox pod needs, which is much faster than all stages."""
    return _build_dockerfile("runtime", "Dockerfile", SOURCE_DIRECTORY, "--target=runtime")


@cache
def build_product_image():
    return _build_dockerfile("kit", "Dockerfile", SOURCE_DIRECTORY, *_download_wheels())


@cache
def build_sandbox_image():
    node_option = f"--build-arg=NODE_IMAGE={_build_language_image('node')}"
    return _build_dockerfile("sandbox", "sandbox.Dockerfile", SOURCE_DIRECTORY / "deploy", node_option)


@cache
def build_busybox_image():
    """Build an image with only a static shell: no Python, no C library and no users."""
    dockerfile_text = (
        'FROM scratch\nCOPY busybox /bin/\nRUN ["/bin/busybox", "--install", "-s", "/bin"]\nENV PATH=/bin\n'
    )
    return load_image(_build_from_text("bare", dockerfile_text, TOOLS_DIRECTORY / "debian/bin"))


@cache
def build_nix_image(version):
    """Build an image with a /nix like the official one: owned by root, read-only, with a lock only root can read."""
    dockerfile_text = f"""FROM {build_busybox_image()}
RUN mkdir -p /nix/store/hello-{version} /nix/var/nix/db && cd /nix/store/hello-{version} \\
    && printf '#!/bin/sh\\necho {version}\\n' >hello && chmod 555 hello . && ln -s $PWD/hello /bin/hello \\
    && umask 077 && touch /nix/var/nix/db/big-lock
"""
    return load_image(_build_from_text(f"nix-{version}", dockerfile_text, TOOLS_DIRECTORY / "bin"))


@cache
def build_postgres_image():
    """Build a substitute for the official image, with the same user, variables and data directory."""
    dockerfile_text = f"""FROM {_build_base_image()}
RUN useradd --uid 999 postgres && install -d -m 700 -o postgres /var/lib/postgresql/data
COPY . /opt/postgres
COPY --from=tools postgres.sh /usr/local/bin/
ENV PATH=/opt/postgres/bin:$PATH PGDATA=/var/lib/postgresql/data
USER 999
ENTRYPOINT ["postgres.sh"]
"""
    return load_image(
        _build_from_text(
            "postgres",
            dockerfile_text,
            TOOLS_DIRECTORY / "postgres",
            f"--build-context=tools={cluster.HARNESS_DIRECTORY}",
        )
    )

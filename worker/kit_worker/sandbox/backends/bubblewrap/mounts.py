"""Selects the host paths that a sandbox can read.

They are an allow-list of read-only mounts, which excludes the home directory, the data directory and secrets in /etc.
"""

import marshal
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import MAGIC_NUMBER
from pathlib import Path

from kit_worker.sandbox.child_process import HELPER_SOURCE
from kit_worker.sandbox.interface import HOME_DIRECTORY, WORKSPACE_DIRECTORY, SandboxError

SANDBOX_UID = 1000
HELPER_BYTECODE_PATH = "/run/kit/helper.pyc"
_PYTHON_LINK_DIRECTORY = "/run/kit/bin"
_SYSTEM_DIRECTORIES = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
_SYSTEM_SEARCH_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")
_ALLOWED_ETC_PATTERNS = """
    alternatives ca-certificates crypto-policies debian_version fonts java java-* ld.so.cache ld.so.conf ld.so.conf.d
    localtime lsb-release maven/logging maven/m2.conf mime.types os-release perl php pki/ca-trust pki/java
    pki/tls/cert.pem pki/tls/certs protocols python3 python3.* services ssl/cert.pem ssl/certs ssl/openssl.cnf terminfo
    timezone
"""
_MASKED_DIRECTORIES = ("/usr/etc", "/usr/local/etc")  # npm and other tools store registry tokens here
_PROTECTED_DIRECTORIES = ("/etc", "/proc", "/run", "/dev", "/tmp", WORKSPACE_DIRECTORY)  # no mount may contain these
_GENERATED_ETC_FILES = frozendict(
    {
        "/etc/passwd": (
            "root:x:0:0::/:/bin/sh\n"
            f"kit:x:{SANDBOX_UID}:{SANDBOX_UID}::{HOME_DIRECTORY}:/bin/bash\n"
            "nobody:x:65534:65534::/:/bin/sh\n"
        ),
        "/etc/group": f"root:x:0:\nkit:x:{SANDBOX_UID}:\nnogroup:x:65534:\n",
        "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
        "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    }
)


@cache
def build_injected_files() -> dict[str, bytes]:
    """Return the content of the files that bwrap creates in a sandbox, by path.

    The sandbox uses the worker's interpreter, so the helper can be bytecode, which starts faster and uses less memory.
    """
    code = compile(HELPER_SOURCE, "helper.py", "exec", dont_inherit=True, optimize=2)
    pyc_header = MAGIC_NUMBER + bytes(12)
    etc_files = {path: text.encode() for path, text in _GENERATED_ETC_FILES.items()}
    return etc_files | {HELPER_BYTECODE_PATH: pyc_header + marshal.dumps(code)}


@dataclass(frozen=True)
class HostMounts:
    arguments: list[str | Path]  # for bwrap; a Path is one that an unprivileged user may be unable to reach
    search_path: str  # the sandbox's PATH variable
    python_path: str


def build_host_mounts(operator_mounts: Sequence[Path], data_dir: Path) -> HostMounts:
    """Build the mounts of the system directories, the worker's interpreter and `operator_mounts`.

    Raises SandboxError if one of them would expose `data_dir` or another private directory.
    """
    data_dir.mkdir(parents=True, exist_ok=True)  # It must exist to be masked.
    home_directory, data_directory = Path.home().resolve(), data_dir.resolve()
    python_path = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    arguments: list[str | Path] = []
    for system_directory in _SYSTEM_DIRECTORIES:
        if os.path.islink(system_directory):
            arguments += ["--symlink", os.readlink(system_directory), system_directory]
        elif os.path.isdir(system_directory):
            arguments += ["--ro-bind", system_directory, system_directory]
    for pattern in _ALLOWED_ETC_PATTERNS.split():
        for path in Path("/etc").glob(pattern):
            arguments += ["--ro-bind-try", str(path), str(path)]
    for directory in [*map(Path, _MASKED_DIRECTORIES), home_directory, data_directory]:
        # A system user's home directory can be /usr/bin or /usr/sbin.
        if directory.is_relative_to("/usr") and directory.is_dir() and directory.name not in ("bin", "sbin"):
            arguments += ["--tmpfs", str(directory), "--remount-ro", str(directory)]
    for path in [*_list_interpreter_directories(), *operator_mounts]:
        _validate_mount(path, home_directory, data_directory)
        arguments += ["--ro-bind", path.resolve(), str(path)]
    for name in ("python", "python3"):
        arguments += ["--symlink", str(python_path), f"{_PYTHON_LINK_DIRECTORY}/{name}"]
    return HostMounts(arguments, _build_search_path(operator_mounts, python_path), str(python_path))


def _list_interpreter_directories() -> list[Path]:
    """Return the directories of the worker's Python if it is outside /usr. Its whole prefix could be ~/.local."""
    prefix = Path(sys.base_prefix).resolve()
    if prefix.is_relative_to("/usr"):
        return []
    return [prefix / name for name in ("bin", "lib", "lib64", "include") if (prefix / name).is_dir()]


def _build_search_path(operator_mounts: Sequence[Path], python_path: Path) -> str:
    directories = [mount / "bin" if (mount / "bin").is_dir() else mount for mount in operator_mounts if mount.is_dir()]
    if python_path.parent != Path("/usr/bin"):
        directories.append(python_path.parent)
    return ":".join([*map(str, directories), _PYTHON_LINK_DIRECTORY, *_SYSTEM_SEARCH_PATH])


def _validate_mount(path: Path, home_directory: Path, data_directory: Path) -> None:
    """Raise SandboxError unless `path` is absolute, exists, and exposes no private directory."""
    if not (path.is_absolute() and path.exists()):
        raise SandboxError(f"KIT_SANDBOX_MOUNTS: {path} is not an absolute path that exists")
    real_path = path.resolve()
    for protected_directory in [home_directory, data_directory, *map(Path, _PROTECTED_DIRECTORIES)]:
        if protected_directory.is_relative_to(real_path):
            raise SandboxError(
                f"KIT_SANDBOX_MOUNTS: {path} would expose {protected_directory} to agents; mount a subdirectory instead"
            )
    if path.is_relative_to(WORKSPACE_DIRECTORY):
        raise SandboxError(f"{path} cannot be mounted in a sandbox, whose volume is mounted at {WORKSPACE_DIRECTORY}")
    if real_path.is_relative_to(data_directory):
        raise SandboxError(f"KIT_SANDBOX_MOUNTS: {path} is inside the data directory, which agents must not read")

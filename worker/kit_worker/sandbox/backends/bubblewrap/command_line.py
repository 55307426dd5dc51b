"""Builds the argv that starts bwrap, preceded by `launcher.py` if bwrap cannot do everything itself."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kit_worker.sandbox.backends.bubblewrap import launcher
from kit_worker.sandbox.child_process import NOBODY_UID


@dataclass(frozen=True, slots=True)
class VolumePath:
    """The path `relative_path` in a volume's `own_directory`.

    The launcher stages `own_directory` as a whole, because overlayfs needs its upper and work directories on one mount.
    """

    own_directory: Path
    relative_path: str


@dataclass(frozen=True, slots=True)
class VolumeMount:
    """A mount at `mount_point` of the files in a volume's `own_directory`, on top of its read-only `layers`."""

    layers: Sequence[Path]
    own_directory: Path
    mount_point: str
    is_writable: bool = True


# A string is passed as it is. The other types name host paths, which the launcher stages if the worker is root.
type BwrapArgument = str | Path | VolumePath | VolumeMount


def build_argv(
    bwrap_path: str, arguments: Sequence[BwrapArgument], *, is_root: bool, supports_overlay: bool
) -> list[str]:
    """Return the argv that runs `bwrap_path` with `arguments`.

    The launcher runs first to drop privileges if `is_root`, and to mount overlays unless bwrap `supports_overlay`.
    """
    staged_paths: dict[Path, str] = {}
    launcher_steps: list[str] = []

    def format_argument(argument: str | Path | VolumePath) -> str:
        if isinstance(argument, VolumePath):
            return f"{format_argument(argument.own_directory)}/{argument.relative_path}"
        if isinstance(argument, Path) and is_root:
            return staged_paths.setdefault(argument, f"{launcher.STAGING_DIRECTORY}/{len(staged_paths)}")
        return str(argument)

    def format_mount(mount: VolumeMount) -> list[str]:
        layers = [format_argument(layer) for layer in mount.layers]
        upper_directory = format_argument(VolumePath(mount.own_directory, "files"))
        work_directory = format_argument(VolumePath(mount.own_directory, "work")) if mount.is_writable else ""
        if layers and supports_overlay:
            sources = layers if mount.is_writable else [*layers, upper_directory]
            source_options = [option for source in sources for option in ("--overlay-src", source)]
            mount_options = ["--overlay", upper_directory, work_directory] if mount.is_writable else ["--ro-overlay"]
            return [*source_options, *mount_options, mount.mount_point]
        if layers:
            launcher_steps.extend(["overlay", work_directory, *layers, upper_directory])
        return ["--bind" if mount.is_writable else "--ro-bind", upper_directory, mount.mount_point]

    bwrap_argv = [bwrap_path]
    for argument in arguments:
        bwrap_argv += format_mount(argument) if isinstance(argument, VolumeMount) else [format_argument(argument)]
    if is_root:
        launcher_steps[:0] = ["unroot", str(NOBODY_UID), *map(str, staged_paths)]
    if not launcher_steps:
        return bwrap_argv
    return [sys.executable, "-I", "-S", launcher.__file__, *launcher_steps, "--", *bwrap_argv]

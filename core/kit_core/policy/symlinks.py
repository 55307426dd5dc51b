"""Resolves paths through the symlinks of a git tree, without file system access."""

from collections.abc import Mapping
from dataclasses import dataclass

MAX_SYMLINK_HOP_COUNT = 40  # Linux fails with ELOOP beyond this count


@dataclass(frozen=True, slots=True)
class Resolution:
    """The result of resolving one path. Paths are relative to the repository root."""

    links: list[str]  # the symlinks that were traversed
    path: str | None  # None for a loop, the repository root, or a path outside the repository


@dataclass(frozen=True, slots=True)
class Symlinks:
    """All symlinks of one git tree."""

    targets: Mapping[str, str]  # by the symlink's path in the repository
    checkout_path: str  # the absolute path of the checkout, through which a target can re-enter the repository

    def resolve_path(self, path: str) -> Resolution:
        """Resolve `path`, absolute or relative to the repository root, like `realpath -m`."""
        prefix = f"{self.checkout_path}/"
        absolute_path = path if path.startswith("/") else prefix + path
        pending_components = absolute_path.split("/")[::-1]  # a stack, with the next component last
        resolved_path = ""
        links: list[str] = []
        while pending_components:
            component = pending_components.pop()
            if component == "..":
                resolved_path = resolved_path.rpartition("/")[0]
            elif component not in ("", "."):
                candidate_path = f"{resolved_path}/{component}"
                target = self.targets.get(candidate_path.removeprefix(prefix))
                if target is None:
                    resolved_path = candidate_path
                    continue
                if len(links) == MAX_SYMLINK_HOP_COUNT:
                    return Resolution(links, None)
                links.append(candidate_path.removeprefix(prefix))
                pending_components += target.split("/")[::-1]
                if target.startswith("/"):
                    resolved_path = ""
        return Resolution(links, resolved_path.removeprefix(prefix) if resolved_path.startswith(prefix) else None)

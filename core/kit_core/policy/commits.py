"""Rules for an agent's commits: protected paths, conflict markers, Git LFS pointers and commit messages."""

import posixpath
import re
from collections.abc import Container, Iterable, Iterator
from fnmatch import fnmatchcase

import yaml
from pathspec import GitIgnoreSpec

from kit_core.domain.config import Config, FlueTarget
from kit_core.policy.instructions import CODEOWNERS_PATHS, is_instruction_path
from kit_core.policy.symlinks import Symlinks
from kit_core.text.markdown import format_code_list

DEFAULT_CI_PATH = ".gitlab-ci.yml"
_CONFIG_PATHS = (".slopkit/config.ts", ".slopkit/flows", ".slopkit/agents", ".slopkit/skills")
_NOTES_PATHS = (".slopkit/notes.md", ".slopkit/*/notes.md")
_MAX_PATH_LENGTH = 4096  # PATH_MAX: the agent needs each path in full
_BINARY_PROBE_BYTES = 8000  # git treats a file as binary if this prefix contains a NUL byte

_SKIP_CI_DIRECTIVE = re.compile(r"\[(?:ci[ _-]skip|skip[ _-]ci)\]", re.IGNORECASE)
# GitLab turns a merge request back into a draft when a commit with such a subject is pushed.
_DRAFT_SUBJECT = re.compile(r"\A\s*(?i:\[draft\]|\(draft\)|draft:)|(?:fixup|squash)!\s")
_CONFLICT_MARKER = re.compile(rb"^(?:<{7}|>{7})(?: |\r?$)", re.MULTILINE)
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\noid sha256:[0-9a-f]{64}\n")


def _find_program_paths(config: Config, files: Container[str]) -> Iterator[str]:
    """Yield those of `files` that `config` runs as a target, tool or watch.

    By changing one of them, an authoring agent could modify its own reviewer.
    """
    commands = [tool.command for tool in config.tools.values()] + [watch.command for watch in config.watches]
    for target in config.targets.values():
        if isinstance(target, FlueTarget):
            yield posixpath.normpath(target.flue)
        else:
            commands.append(target.command)
    for argument in (argument for command in commands for argument in command):
        for word in {argument, *re.findall(r"[\w./+@-]+", argument)}:
            components = posixpath.normpath(word).split("/")
            # An absolute path may point into the checkout, so each of its suffixes is a candidate.
            for start_index in range(len(components) if word.startswith("/") else 1):
                if (path := "/".join(components[start_index:])) in files:
                    yield path


class ProtectedPaths:
    """The paths that agents may not change. Matching is case-insensitive, like many users' file systems."""

    def __init__(self, config: Config, ci_paths: Iterable[str] = (), files: Container[str] = ()) -> None:
        """Protect `config.protected_paths`, and each built-in group of paths that `config.allow_changes` omits.

        `ci_paths` are the CI configuration and its includes. `files` are the paths in the default branch.
        """
        self.covers_instructions = not {"config", "instructions"} & set(config.allow_changes)
        paths_by_group = {
            "config": (*_CONFIG_PATHS, *_find_program_paths(config, files)),
            "instructions": CODEOWNERS_PATHS if self.covers_instructions else (),
            "notes": _NOTES_PATHS,
            "ci": (DEFAULT_CI_PATH, ".gitlab/ci", *ci_paths),
        }
        self._roots: set[str] = set()  # protected with their subtrees, in their original letter case
        self._globs: set[str] = set()
        self._exact_paths: set[str] = set()
        self._patterns = GitIgnoreSpec.from_lines(pattern.casefold() for pattern in config.protected_paths)
        for group, paths in paths_by_group.items():
            if group not in config.allow_changes:
                for path in paths:
                    self._add_subtree(path)

    def _add_subtree(self, glob: str) -> None:
        """Protect the paths that match `glob` and everything below them. Brackets in `glob` are literal."""
        self._roots.add(glob)
        self.add_file(glob)
        glob = glob.casefold().replace("[", "[[]")
        self._globs |= {glob, f"{glob}/*"}

    def add_file(self, path: str) -> None:
        """Protect `path` and its parent directories, which a file or a symlink could otherwise replace."""
        path = path.casefold()
        while path:
            self._exact_paths.add(path)
            path = path.rpartition("/")[0]

    def follow_symlinks(self, symlinks: Symlinks) -> None:
        """Protect what each protected path resolves to, and every symlink that its resolution traverses."""
        visited_paths: set[str] = set()
        while pending_paths := {*self._roots, *filter(self._covers_subtree, symlinks.targets)} - visited_paths:
            visited_paths |= pending_paths
            for resolution in map(symlinks.resolve_path, pending_paths):
                for link in resolution.links:
                    self.add_file(link)
                if resolution.path:
                    self._add_subtree(resolution.path)

    def _covers_subtree(self, path: str) -> bool:
        folded_path = path.casefold()
        return (
            (self.covers_instructions and is_instruction_path(path))
            or any(fnmatchcase(folded_path, glob) for glob in self._globs)
            or self._patterns.match_file(folded_path)
        )

    def is_protected(self, path: str) -> bool:
        return path.casefold() in self._exact_paths or self._covers_subtree(path)


def protect_file(config: Config, path: str) -> Config:
    """Return `config` with the literal `path`, relative to the repository root, added to `protected_paths`."""
    pattern = "/" + re.sub(r"[][*?\\ ]", r"\\\g<0>", path)
    return config.model_copy(update={"protected_paths": [*config.protected_paths, pattern]})


def get_local_ci_path(setting: str | None) -> str:
    """Return the repository path that GitLab's `ci_config_path` `setting` names.

    Returns `DEFAULT_CI_PATH` if `setting` is empty, a URL, or a file in another project (`path@project`).
    """
    if not setting or "@" in setting or "://" in setting:
        return DEFAULT_CI_PATH
    return posixpath.normpath(setting).lstrip("/")


def _list_mapping_values(node: yaml.Node, key: str) -> list[yaml.Node]:
    """Return every value of `key` in `node`, since a key can be repeated, or [] if `node` is not a mapping."""
    if not isinstance(node, yaml.MappingNode):
        return []
    return [value_node for key_node, value_node in node.value if key_node.value == key]


def list_ci_includes(data: bytes) -> list[str]:
    """Return the local paths or globs that the CI configuration `data` includes, or [] if it is invalid YAML."""
    try:
        documents = list(yaml.compose_all(data, yaml.BaseLoader))
    except yaml.YAMLError, RecursionError:
        return []
    paths = []
    for include in (node for document in documents for node in _list_mapping_values(document, "include")):
        for entry in include.value if isinstance(include, yaml.SequenceNode) else [include]:
            for node in _list_mapping_values(entry, "local") or [entry]:
                if isinstance(node, yaml.ScalarNode) and node.value.strip("/.") and "://" not in node.value:
                    paths.append(posixpath.normpath(node.value).lstrip("/"))
    return paths


def count_conflict_markers(data: bytes | None) -> int:
    """Count the `<<<<<<<` and `>>>>>>>` lines in `data`. Returns 0 for a missing or binary file."""
    return len(_CONFLICT_MARKER.findall(data)) if data and b"\0" not in data[:_BINARY_PROBE_BYTES] else 0


def is_lfs_pointer(data: bytes) -> bool:
    return _LFS_POINTER.match(data) is not None


def find_message_problem(sha: str, message: str) -> str | None:
    """Return a rejection message for the agent if GitLab would act on the commit `message` of `sha`, else None."""
    if match := _SKIP_CI_DIRECTIVE.search(message):
        return f"The message of {sha[:8]} has `{match[0]}`, which would keep the project's pipeline from running."
    if match := _DRAFT_SUBJECT.search(message.strip().partition("\n")[0]):
        return f"The subject of {sha[:8]} has `{match[0].strip()}`, which would make the merge request a draft."
    return None


def format_path_list(paths: Iterable[str]) -> str:
    """Format `paths` as sorted, deduplicated Markdown code spans."""
    return format_code_list(sorted(set(paths)), max_length=_MAX_PATH_LENGTH)

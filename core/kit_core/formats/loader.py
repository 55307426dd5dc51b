"""Loads a project's definitions and work items.

Each public function either returns fully valid values, or raises `InvalidFilesError` with every diagnostic.
"""

import re
from collections.abc import Collection, Iterator
from functools import cache
from importlib import resources

from kit_core.domain.config import Config
from kit_core.domain.definitions import Definitions, SkillDefinition
from kit_core.domain.diagnostics import Diagnostic, quote_value
from kit_core.domain.flow import Flow
from kit_core.domain.paths import CONFIG_PATH, DEFINITION_PATHS, SLOPKIT_DIRECTORY
from kit_core.domain.status import Kind
from kit_core.domain.values import IDENTIFIER_DESCRIPTION, IDENTIFIER_PATTERN
from kit_core.domain.work_item import WorkItem
from kit_core.formats import backlog, overlays, typescript, work_item, yaml_tree
from kit_core.formats.consistency import DefinedNames, check_config_consistency, check_flow_consistency
from kit_core.formats.diagnostics import InvalidFilesError, ParseError, collect_diagnostics
from kit_core.formats.files import FileMapping, decode_text, get_regular_file_data
from kit_core.formats.syntax_tree import validate_tree

MAX_DEFINITION_COUNT = 500

# Both patterns match paths relative to `.slopkit/`.
_DEFINITION_PATH_PATTERN = re.compile(
    r"agents/(?P<role>[^/.][^/]*)\.(?i:md)|flows/(?P<flow>[^/.][^/]*)\.(?i:ya?ml)|skills/(?P<skill>[^/]+)/(?i:skill\.md)"
)
# Also matches a wrong case or extension, so that such a file is reported instead of ignored.
_CANDIDATE_PATH_PATTERN = re.compile(r"(?i:config\.(?:[cm]?[jt]s|json|ya?ml|toml)$|(?:agents|flows|skills)/)")


def load_definitions(files: FileMapping) -> Definitions:
    """Return the config, roles, flows and skills in `files`, merged over the built-in roles and flows."""
    diagnostics: list[Diagnostic] = []
    definitions, _ = _parse_definitions(files, diagnostics)
    if diagnostics:
        raise InvalidFilesError(diagnostics)
    return definitions


def load_project_files(files: FileMapping, branches: Collection[str] = ()) -> tuple[Definitions, list[WorkItem]]:
    """Return the definitions and the work items in `files`, or raise with the diagnostics of both.

    Each of `branches` that starts with the configured branch prefix supplies an id that work items may reference.
    """
    diagnostics: list[Diagnostic] = []
    definitions, names = _parse_definitions(files, diagnostics)
    prefix = definitions.config.branch_prefix
    known_ids = {branch.removeprefix(prefix) for branch in branches if branch.startswith(prefix)}
    items = []
    with collect_diagnostics(SLOPKIT_DIRECTORY, diagnostics):
        items = backlog.parse_backlog(files, names, known_ids)
    if diagnostics:
        raise InvalidFilesError(diagnostics)
    return definitions, items


def load_work_items(
    files: FileMapping, definitions: Definitions | None = None, *, known_ids: Collection[str] = frozenset()
) -> list[WorkItem]:
    """Return the work items in `files`, sorted by path.

    `known_ids` are ids outside `files`, such as those in open merge requests, that the items may reference.
    Flow and target names are checked only if `definitions` is given.
    """
    names = _get_defined_names(definitions) if definitions else DefinedNames()
    return backlog.parse_backlog(files, names, known_ids)


def load_task_file(path: str, data: bytes, definitions: Definitions | None = None) -> WorkItem:
    """Parse `data` as a task, whatever its `path`. Its blockers are not resolved."""
    item = work_item.parse_work_item(path, data, Kind.TASK)
    if definitions and (diagnostics := list(backlog.find_unknown_names(item, _get_defined_names(definitions)))):
        raise InvalidFilesError(diagnostics)
    return item


def _get_defined_names(definitions: Definitions) -> DefinedNames:
    return DefinedNames.from_config(definitions.config, definitions.roles, definitions.flows)


def _parse_definitions(files: FileMapping, diagnostics: list[Diagnostic]) -> tuple[Definitions, DefinedNames]:
    """Return the valid definitions and the defined names, and append errors to `diagnostics`.

    The names include invalid roles and flows, so that references to them are not reported as well.
    """
    paths = _find_definition_paths(files, diagnostics)
    roles, flows = overlays.load_builtin_roles(), dict(_load_builtin_flows())
    skills: dict[str, SkillDefinition] = {}
    role_names, flow_names = {*roles, *paths["role"]}, {*flows, *paths["flow"]}

    def read_text(path: str) -> str:
        return decode_text(get_regular_file_data(files[path]))

    config = None if CONFIG_PATH in files else Config()
    names = DefinedNames.from_config(config, role_names, flow_names)
    if CONFIG_PATH in files:
        with collect_diagnostics(CONFIG_PATH, diagnostics):
            tree = typescript.parse_default_export(read_text(CONFIG_PATH))
            config = validate_tree(Config, tree, CONFIG_PATH, is_strict=True)
            names = DefinedNames.from_config(config, role_names, flow_names)
            for key_path, message in check_config_consistency(config, names):
                diagnostics.append(tree.build_diagnostic(CONFIG_PATH, key_path, message))
    for name, path in paths["role"].items():
        with collect_diagnostics(path, diagnostics):
            roles[name] = overlays.parse_role(name, path, read_text(path))
    for name, path in paths["flow"].items():
        with collect_diagnostics(path, diagnostics):
            flows[name] = _parse_flow(path, read_text(path), names)
    for name, path in paths["skill"].items():
        with collect_diagnostics(path, diagnostics):
            skills[name] = overlays.parse_skill(path, read_text(path))
    return Definitions(config=config or Config(), roles=roles, flows=flows, skills=skills), names


def _parse_flow(path: str, text: str, names: DefinedNames) -> Flow:
    tree = yaml_tree.parse_yaml(text, typed_keys=("input",))
    if not isinstance(tree.value, dict):
        raise ParseError(tree.line, 'a flow starts with "stages:", followed by the list of its stages')
    flow = validate_tree(Flow, tree, path)
    if violations := list(check_flow_consistency(flow, names)):
        raise InvalidFilesError(tree.build_diagnostic(path, key_path, message) for key_path, message in violations)
    return flow


@cache
def _load_builtin_flows() -> dict[str, Flow]:
    directory = resources.files("kit_core.builtin") / "flows"
    return {
        file.name.removesuffix(".yaml"): _parse_flow(file.name, file.read_text(encoding="utf-8"), DefinedNames())
        for file in sorted(directory.iterdir(), key=lambda file: file.name)
    }


def _find_definition_paths(files: FileMapping, diagnostics: list[Diagnostic]) -> dict[str, dict[str, str]]:
    """Return the path of each definition by category and name, and append invalid paths to `diagnostics`."""
    paths: dict[str, dict[str, str]] = {"role": {}, "flow": {}, "skill": {}}
    for path in _iter_candidate_paths(files):
        with collect_diagnostics(path, diagnostics):
            match = _DEFINITION_PATH_PATTERN.fullmatch(path.removeprefix(f"{SLOPKIT_DIRECTORY}/"))
            if match and match.lastgroup:
                category, name = match.lastgroup, match[match.lastgroup].lower()
                if name == "readme":
                    continue
                if not re.fullmatch(IDENTIFIER_PATTERN, name):
                    raise ParseError(1, f"{quote_value(name)} cannot name a {category}; use {IDENTIFIER_DESCRIPTION}")
                if (first_path := paths[category].setdefault(name, path)) != path:
                    raise ParseError(1, f"{first_path} defines the {category} {quote_value(name)} too")
            elif path == SLOPKIT_DIRECTORY or path.startswith(DEFINITION_PATHS):
                if path.count("/") <= 2:
                    get_regular_file_data(files[path])  # Rejects a symlink, which could hide a directory.
            else:
                # Only these exact paths are protected from agents, so no other spelling may take effect.
                raise ParseError(1, f"this would be ignored; definitions are read from {', '.join(DEFINITION_PATHS)}")
    if sum(map(len, paths.values())) > MAX_DEFINITION_COUNT:
        message = f"there are more than {MAX_DEFINITION_COUNT} roles, flows and skills"
        raise InvalidFilesError([Diagnostic(SLOPKIT_DIRECTORY, 1, message)])
    return paths


def _iter_candidate_paths(files: FileMapping) -> Iterator[str]:
    prefix = f"{SLOPKIT_DIRECTORY}/"
    for path in sorted(files):
        if path in (SLOPKIT_DIRECTORY, *DEFINITION_PATHS) or (
            path.startswith(prefix) and _CANDIDATE_PATH_PATTERN.match(path, len(prefix))
        ):
            yield path

"""Statically checks each `Reason(...)` call against its template. A missing parameter would crash a job at run time."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from string import Formatter

import pytest

from kit_core.domain.reasons import ReasonCode
from kit_core.messages.reason_templates import REASON_TEMPLATES

REPOSITORY = Path(__file__).parents[4]
PACKAGES = ("acceptor/kit_acceptor", "console/kit_console", "core/kit_core", "kit_sync/kit_sync", "worker/kit_worker")
REASON_MODULE = "core/kit_core/domain/reasons.py"
FUNCTION_TYPES = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class ReasonCall:
    location: str
    code_names: frozenset[str]  # every code that the first argument can have
    parameter_names: frozenset[str]


def get_last_name(expression: ast.expr) -> str | None:
    """Return `name` for the expressions `name` and `owner.name`, else None."""
    return getattr(expression, "attr", None) or getattr(expression, "id", None)


def iter_calls(node: ast.AST, scope: ast.AST) -> Iterator[tuple[ast.Call, ast.AST]]:
    """Yield each call under `node`, with its innermost function or else `scope`."""
    if isinstance(node, ast.Call):
        yield node, scope
    for child in ast.iter_child_nodes(node):
        yield from iter_calls(child, node if isinstance(node, FUNCTION_TYPES) else scope)


class ReasonCallFinder:
    """Finds the `Reason(...)` calls in `sources`, which maps each path to its Python source."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        self._modules = {path: ast.parse(source) for path, source in sources.items()}
        self._calls = [
            (call, scope, path) for path, module in self._modules.items() for call, scope in iter_calls(module, module)
        ]

    def list_calls(self) -> list[ReasonCall]:
        return [
            ReasonCall(
                f"{path}:{call.lineno}",
                frozenset(self._iter_code_names(call.args[0], scope, path)),
                frozenset(keyword.arg or "**" for keyword in call.keywords),
            )
            for call, scope, path in self._calls
            if get_last_name(call.func) == "Reason" or (get_last_name(call.func) == "cls" and path == REASON_MODULE)
        ]

    def _iter_code_names(self, expression: ast.AST, scope: ast.AST, path: str) -> Iterator[str]:
        """Yield the name of each reason code that `expression` can evaluate to."""
        match expression:
            case ast.Attribute(value=ast.Name(id="ReasonCode"), attr=code_name):
                yield code_name
                return
            case ast.Name(id=name):
                if isinstance(scope, FUNCTION_TYPES) and f"{name}: ReasonCode" in map(ast.unparse, scope.args.args):
                    yield from self._iter_argument_code_names(scope.name)
                children = list(self._iter_assigned_values(name, scope, path))
            case ast.IfExp(body=body, orelse=alternative):
                children = [body, alternative]
            case ast.Subscript(value=mapping):
                children = [mapping]
            case _:
                children = list(ast.iter_child_nodes(expression))
        for child in children:
            yield from self._iter_code_names(child, scope, path)

    def _iter_assigned_values(self, name: str, scope: ast.AST, path: str) -> Iterator[ast.expr]:
        """Yield the expressions that are assigned to `name` in `scope`, or at the top level of its module."""
        for node in (*ast.walk(scope), *self._modules[path].body):
            match node:
                case ast.Assign(targets=[ast.Name(id=target)]) | ast.AnnAssign(target=ast.Name(id=target)):
                    if target == name and node.value:
                        yield node.value

    def _iter_argument_code_names(self, function_name: str) -> Iterator[str]:
        """Yield the codes that are passed to `function_name`, directly or as in `call_soon(function, code)`."""
        for call, scope, path in self._calls:
            if function_name in map(get_last_name, (call.func, *call.args[:1])):
                for argument in call.args:
                    if isinstance(argument, ast.Name | ast.Attribute | ast.IfExp):
                        yield from self._iter_code_names(argument, scope, path)


def get_template_fields(code_name: str) -> set[str]:
    return {field for _, field, _, _ in Formatter().parse(REASON_TEMPLATES[ReasonCode[code_name]]) if field is not None}


def list_mismatches(calls: list[ReasonCall]) -> list[str]:
    return [
        f"{call.location}: {name} takes {sorted(get_template_fields(name))}, and gets {sorted(call.parameter_names)}"
        for call in calls
        for name in sorted(call.code_names)
        if call.parameter_names != get_template_fields(name)
    ]


@pytest.fixture(scope="module")
def reason_calls() -> list[ReasonCall]:
    sources = {
        str(path.relative_to(REPOSITORY)): source
        for package in PACKAGES
        for path in sorted((REPOSITORY / package).rglob("*.py"))
        if "Reason" in (source := path.read_text())
    }
    return ReasonCallFinder(sources).list_calls()


def test_every_code_has_a_template():
    assert set(REASON_TEMPLATES) == set(ReasonCode)


def test_every_call_has_a_statically_known_code(reason_calls):
    assert [call.location for call in reason_calls if not call.code_names] == []


def test_every_call_passes_exactly_the_template_fields(reason_calls):
    assert list_mismatches(reason_calls) == []


def test_every_code_is_constructed(reason_calls):
    constructed_names = {name for call in reason_calls for name in call.code_names}
    assert sorted(ReasonCode.__members__.keys() - constructed_names) == []


@pytest.mark.parametrize(
    "source",
    [
        "Reason(ReasonCode.TEXT)",
        "Reason(ReasonCode.MERGE, text='a')",
        "Reason(ReasonCode.TEXT, **parameters)",
        "Reason(ReasonCode.MERGE if is_ready else ReasonCode.TEXT)",
        "CODES = {'a': ReasonCode.TEXT}\ndef build():\n  code = CODES.get('a', ReasonCode.MERGE)\n  Reason(code)",
        "def stop(code: ReasonCode):\n  Reason(code)\nstop(ReasonCode.TEXT)",
        "def stop(code: ReasonCode):\n  Reason(code)\ndef renew():\n  code = ReasonCode.TEXT\n  call_soon(stop, code)",
    ],
)
def test_checker_detects_a_mismatch(source):
    assert len(list_mismatches(ReasonCallFinder({"example.py": source}).list_calls())) == 1

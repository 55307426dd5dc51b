"""A parsed value with its location in the source file."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kit_core.domain.diagnostics import Diagnostic

type NodeValue = str | float | bool | list[SyntaxNode] | dict[str, SyntaxNode] | None


class SyntaxNode(NamedTuple):
    """A scalar, list or mapping. `depth` and the two counts measure it with all aliases expanded."""

    value: NodeValue
    line: int
    depth: int = 0
    value_count: int = 1
    character_count: int = 0

    def to_python(self) -> Any:
        """Return the value as plain dictionaries, lists and scalars."""
        if isinstance(self.value, dict):
            return {key: child.to_python() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.to_python() for child in self.value]
        return self.value

    def find_location(self, key_path: Sequence[str | int]) -> tuple[int, str]:
        """Return the line of the descendant at `key_path`, and its name in the form `stages[0].action`.

        Keys that the tree lacks, such as the union tags in pydantic's error locations, are skipped.
        """
        node, name = self, ""
        for key in key_path:
            if isinstance(node.value, dict) and isinstance(key, str) and key in node.value:
                node, name = node.value[key], f"{name}.{key[:100]}"
            elif isinstance(node.value, list) and isinstance(key, int) and key < len(node.value):
                node, name = node.value[key], f"{name}[{key}]"
        return node.line, name.removeprefix(".")

    def build_diagnostic(self, path: str, key_path: Sequence[str | int], message: str) -> Diagnostic:
        """Return a diagnostic for the file `path`, located at `key_path` and prefixed with that key's name."""
        line, name = self.find_location(key_path)
        return Diagnostic(path, line, f"{name}: {message}" if name else message)

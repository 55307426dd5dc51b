"""The exceptions that parsers raise, and their conversion to diagnostics."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from kit_core.domain.diagnostics import Diagnostic
from kit_core.errors import KitError

_MAX_LISTED_DIAGNOSTIC_COUNT = 20


class InvalidFilesError(KitError):
    """One or more files are invalid. `diagnostics` has every error, and the message lists the first few."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = sorted(set(diagnostics))
        lines = [str(diagnostic) for diagnostic in self.diagnostics[:_MAX_LISTED_DIAGNOSTIC_COUNT]]
        if omitted_count := len(self.diagnostics) - len(lines):
            lines.append(f"… and {omitted_count} more")
        super().__init__("\n".join(lines))


class ParseError(Exception):
    """An error at `line` of the text being parsed. `collect_diagnostics` adds the file's path."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


@contextmanager
def collect_diagnostics(path: str, diagnostics: list[Diagnostic]) -> Iterator[None]:
    """Suppress a parse or validation error for the file `path`, and append it to `diagnostics`."""
    try:
        yield
    except ParseError as error:
        diagnostics.append(Diagnostic(path, error.line, str(error)))
    except InvalidFilesError as error:
        diagnostics.extend(error.diagnostics)

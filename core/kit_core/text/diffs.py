"""Analyzes a git diff in linear time: maps a new line to its old position, and detects weakened tests."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kit_core.text.diff_parser import FileDiff, parse_file_diffs

_MAX_SEARCHED_LINE_LENGTH = 500  # a longer line is generated or minified
_MAX_LISTED_TEST_COUNT = 5
_MAX_WARNING_COUNT = 20

_SOURCE_FILE_EXTENSION = re.compile(
    r"\.(?:py|[cm]?[jt]sx?|go|rs|rb|java|kt|scala|cs|php|exs?|swift|dart|c|cc|cpp|sh|bats)$"
)
_TEST_FILE_NAME = re.compile(
    r"(?:^|/)(?:test_[^/]+|tests?\.\w+|[^/]+(?:[_.-](?:test|spec)|Tests?|Spec)\.\w+|[^/]+\.bats)$"
)
_TEST_DIRECTORY = re.compile(r"(?:^|/)(?:tests?|spec|__tests__|e2e)/", re.IGNORECASE)
_COMMENT_START = re.compile(r"#(?!\[)|//|/\*|\* ")
_TEST_DECLARATION = re.compile(
    r"(?:(?:async|public|static) )*(?:def|func|function|void) ((?:test|Test)\w*)"
    r"|[xf]?(?:it|test|specify|scenario|@test|TEST_CASE)(?:\.\w+)*[ (] ?(['\"`])(.+?)\2"
    r"|TEST(?:_[FP])?\(\w+, ?(\w+)"
)
# An attribute or annotation that makes the next function a test, whatever its name.
_TEST_ATTRIBUTE = re.compile(r"#\[(?:\w+::)?test\b|@(?:Parameterized)?Test\b|\[(?:Fact|Theory|Test|TestMethod)\b")
_FUNCTION_DECLARATION = re.compile(r"\b(?:fn|fun|func|void|Task|function) (\w+|`[^`]+`)")
_SKIP_MARKER = re.compile(
    r"(?:@|pytestmark ?= ?\[?|.*marks ?= ?\[?)(?:pytest\.)?mark\.(?:skip|skipif|xfail)\b|pytest\.(?:skip|xfail)\("
    r"|@(?:unittest\.)?(?:skip(?:If|Unless)?|expectedFailure)\b|self\.skipTest\(|raise (?:unittest\.)?SkipTest"
    r"|(?:it|test|describe|context|suite)\.(?:skip|skipIf|todo|failing|fails|fixme)\b|x(?:it|test|describe)[ (]"
    r"|this\.skip\(|[tb]\.Skip(?:f|Now)?\(|#\[ignore\b|@(?:Disabled|Ignore)\b|\[Ignore\b|\[(?:Fact|Theory)\(Skip\b"
    r"|(?:skip|pending)(?:$|[ (]['\"])|\$this->markTest(?:Skipped|Incomplete)|GTEST_SKIP|@(?:module)?tag :skip"
)
_FOCUS_MARKER = re.compile(r"(?:it|test|describe|context)\.only\b|f(?:it|describe)[ (]['\"`]")
_ASSERTION = re.compile(
    r"(?:await |return |(?:async )?with )?(?:self\.|\$this->|t\.|Assertions\.|pytest\.)?"
    r"(?:assert|Assert|refute|expect[ ({.]|require\.[A-Z]|raises\(|XCTAssert|EXPECT_|ASSERT_|REQUIRE\(|CHECK\()"
    r"|t\.(?:Error|Fatal)f?\("
)
_EXACT_COMPARISON = re.compile(
    r"(?<![!=])==|(?<!Not)(?<!not)Equals?\(|_eq!|_EQ\(|_equal\b|\.(?:toBe|equal|eql)\(|\.to eq"
)
_LOOSE_COMPARISON = re.compile(
    r"is not None|!==? ?(?:None|null|nil|undefined)|[<>]=? ?0\b|isinstance\(|Not(?:None|Null|Nil|Empty)\(|\.is_ok\(\)"
    r"|toBe(?:Truthy|Defined|InstanceOf)\(|expect\.any|be_truthy|be_present|^assert [\w.]+(?:\([^()]*\))?$"
)
_TAUTOLOGY = re.compile(
    r"^assert!?[ (](?:True|true|1)\)?;?$|\bor True\b|\|\| ?true\b|True\((?:True|true)\)|expect\(true\)"
)


class DiffPosition(NamedTuple):
    old_path: str
    old_line: int | None  # None for a line that the patch adds


@dataclass(frozen=True, slots=True)
class _PossibleMoves:
    """Changes in any file of a diff that offset the opposite change in another file, because code was moved."""

    added_tests: Counter[str] = field(default_factory=Counter)
    added_assertions: Counter[str] = field(default_factory=Counter)
    removed_skips: Counter[str] = field(default_factory=Counter)


def find_diff_position(diff_text: str, path: str, line: int) -> DiffPosition | None:
    """Return the old position of the new line number `line` of `path`, or None if `diff_text` omits that line."""
    for file in parse_file_diffs(diff_text):
        if file.path != path:
            continue
        for diff_line in file.lines:
            if diff_line.prefix != "-" and diff_line.new_line_number == line:
                return DiffPosition(file.old_path, diff_line.old_line_number if diff_line.prefix == " " else None)
    return None


def is_test_path(path: str) -> bool:
    """Return whether `path` is named like a test file or is in a test directory."""
    return bool(_TEST_FILE_NAME.search(path) or _TEST_DIRECTORY.search(path))


def find_weakened_tests(diff_text: str) -> list[str]:
    """Return a Markdown warning for each way in which `diff_text` deletes, skips or loosens tests.

    A test that is only moved or renamed is not reported. The detection is heuristic, based on regular expressions.
    """
    files = [
        file
        for file in parse_file_diffs(diff_text)
        if _can_contain_tests(file.old_path) or _can_contain_tests(file.path)
    ]
    moves = _collect_possible_moves(files)
    warnings = [f"`{file.old_path}`: {weakening}." for file in files for weakening in _describe_weakenings(file, moves)]
    if len(warnings) > _MAX_WARNING_COUNT:
        warnings[_MAX_WARNING_COUNT:] = [f"And {len(warnings) - _MAX_WARNING_COUNT} more of this kind."]
    return warnings


def _can_contain_tests(path: str) -> bool:
    # Rust's unit tests are in the same file as the code that they test.
    return bool(_SOURCE_FILE_EXTENSION.search(path)) and (is_test_path(path) or path.endswith(".rs"))


def _collect_possible_moves(files: list[FileDiff]) -> _PossibleMoves:
    moves = _PossibleMoves()
    for file in files:
        added_lines, removed_lines = _list_code_lines(file, "+"), _list_code_lines(file, "-")
        old_tests, new_tests = _count_old_and_new_tests(file)
        moves.added_tests.update(new_tests - old_tests)
        moves.added_assertions.update(_count_lines(_ASSERTION, added_lines) - _count_lines(_ASSERTION, removed_lines))
        moves.removed_skips.update(_count_lines(_SKIP_MARKER, removed_lines) - _count_lines(_SKIP_MARKER, added_lines))
    return moves


def _describe_weakenings(file: FileDiff, moves: _PossibleMoves) -> Iterator[str]:
    """Yield a phrase for each way in which the tests of `file` became weaker, unless `moves` offset it."""
    old_tests, new_tests = _count_old_and_new_tests(file)
    removed_tests = _subtract_counts(old_tests - new_tests, moves.added_tests)
    has_test_file_name = bool(_TEST_FILE_NAME.search(file.path))
    if file.is_deleted:
        if removed_tests or (not old_tests and has_test_file_name):
            yield "the test file is deleted" if has_test_file_name else "deleted, with its tests"
        return
    if _TEST_FILE_NAME.search(file.old_path) and not has_test_file_name:
        yield f"renamed to `{file.path}`, where it may no longer run"

    added_lines, removed_lines = _list_code_lines(file, "+"), _list_code_lines(file, "-")
    old_assertions, new_assertions = _count_lines(_ASSERTION, removed_lines), _count_lines(_ASSERTION, added_lines)
    removed_assertions = _subtract_counts(old_assertions - new_assertions, moves.added_assertions)
    added_assertions = list((new_assertions - old_assertions).elements())
    removed_assertion_count = len(removed_assertions) - len(added_assertions)
    # Outside a test directory, an assertion in a Rust file may belong to production code.
    has_only_test_code = not file.path.endswith(".rs") or _TEST_DIRECTORY.search(file.path)
    if len(removed_tests) > (new_tests - old_tests).total():
        yield f"{_format_count(len(removed_tests), 'test')} removed ({_format_test_names(removed_tests)})"
    elif removed_assertion_count > 0 and has_only_test_code:
        yield f"{_format_count(removed_assertion_count, 'assertion')} removed"

    added_skips = _subtract_counts(_count_lines(_SKIP_MARKER, added_lines), moves.removed_skips)
    new_skip_count = len(added_skips) - _count_lines(_SKIP_MARKER, removed_lines).total()
    if new_skip_count > 0:
        yield f"{_format_count(new_skip_count, 'test')} newly skipped or expected to fail"
    if _count_lines(_FOCUS_MARKER, added_lines).total() > _count_lines(_FOCUS_MARKER, removed_lines).total():
        yield "a focused test now keeps the others from running"
    yield from _describe_weaker_assertions(removed_assertions, added_assertions)


def _describe_weaker_assertions(removed_assertions: list[str], added_assertions: list[str]) -> Iterator[str]:
    def count_net_additions(pattern: re.Pattern[str]) -> int:
        added_count = sum(1 for line in added_assertions if pattern.search(line))
        removed_count = sum(1 for line in removed_assertions if pattern.search(line))
        return added_count - removed_count

    loosened_count = min(-count_net_additions(_EXACT_COMPARISON), count_net_additions(_LOOSE_COMPARISON))
    if loosened_count > 0:
        yield f"{_format_count(loosened_count, 'exact assertion')} replaced by a looser check"
    tautology_count = count_net_additions(_TAUTOLOGY)
    if tautology_count > 0:
        yield f"{_format_count(tautology_count, 'new assertion')} that cannot fail"


def _list_code_lines(file: FileDiff, prefixes: str) -> list[str]:
    """Return the non-comment lines of `file` whose diff prefix is in `prefixes`, with normalized whitespace."""
    lines = (" ".join(line.text[:_MAX_SEARCHED_LINE_LENGTH].split()) for line in file.lines if line.prefix in prefixes)
    return [line for line in lines if not _COMMENT_START.match(line)]


def _count_old_and_new_tests(file: FileDiff) -> tuple[Counter[str], Counter[str]]:
    """Count the tests that the hunks of `file` declare, by name, before and after the change."""
    return _count_tests(_list_code_lines(file, "- ")), _count_tests(_list_code_lines(file, "+ "))


def _count_tests(lines: list[str]) -> Counter[str]:
    test_counts: Counter[str] = Counter()
    is_after_test_attribute = False
    for line in lines:
        is_after_test_attribute = is_after_test_attribute or bool(_TEST_ATTRIBUTE.match(line))
        if is_after_test_attribute and (match := _FUNCTION_DECLARATION.search(line)):
            test_counts[match[1].strip("`")] += 1
            is_after_test_attribute = False
        elif match := _TEST_DECLARATION.match(line):
            test_counts[match[1] or match[3] or match[4]] += 1
    return test_counts


def _count_lines(pattern: re.Pattern[str], lines: list[str]) -> Counter[str]:
    """Count the occurrences of each of the `lines` that start with `pattern`."""
    return Counter(line for line in lines if pattern.match(line))


def _subtract_counts(counts: Counter[str], subtracted_counts: Counter[str]) -> list[str]:
    """Return the elements of `counts - subtracted_counts`, in time independent of the size of `subtracted_counts`."""
    return [key for key, count in counts.items() for _ in range(count - subtracted_counts[key])]


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _format_test_names(names: list[str]) -> str:
    formatted = ", ".join(f"`{name.replace('`', '')}`" for name in names[:_MAX_LISTED_TEST_COUNT])
    return f"{formatted}, …" if len(names) > _MAX_LISTED_TEST_COUNT else formatted

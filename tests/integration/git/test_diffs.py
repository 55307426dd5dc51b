"""Analysis of diffs that real git produces."""

import pytest

from kit_core.text.diffs import find_diff_position, find_weakened_tests
from tests.support.git import OriginRepository

PYTHON_SOURCE = "def test_sum():\n    assert total(1, 2) == 3\n    assert total() == 0\n\n\n"
PYTHON_SOURCE += "def test_tax():\n    assert tax(1) == 2\n"
JS_SOURCE = "it('adds', () => {\n  expect(sum(1, 2)).toBe(3)\n})\n"
GO_SOURCE = 'func TestSum(t *testing.T) {\n\tif sum() != 0 {\n\t\tt.Fatal("sum")\n\t}\n}\n'
RUST_SOURCE = "fn sum() {\n    assert!(ready());\n}\n\n#[test]\nfn sums() {\n    assert_eq!(sum(), 0);\n}\n"
JAVA_SOURCE = "class SumTest {\n  @Test\n  void adds() {\n    assertEquals(3, sum());\n  }\n}\n"
QUOTED_PATH = 'é "x".txt'
BASE_FILES = {
    "tests/test_a.py": PYTHON_SOURCE,
    "tests/data.json": "{}\n",
    "a.test.ts": JS_SOURCE,
    "a_test.go": GO_SOURCE,
    "src/lib.rs": RUST_SOURCE,
    "SumTest.java": JAVA_SOURCE,
    "app.py": "assert ready\n",
    QUOTED_PATH: "".join(f"-- {number}\n" for number in range(1, 21)),
}
SUM_TEST, TAX_TEST = PYTHON_SOURCE.split("\n\n\n")


@pytest.fixture(scope="module")
def create_diff(tmp_path_factory):
    """Return a function that commits `files` on top of `BASE_FILES`, and returns the diff."""
    origin = OriginRepository(tmp_path_factory.mktemp("diffs") / "origin")
    base = origin.commit_files(BASE_FILES)

    def commit_and_diff(files):
        origin.run_git("reset", "-q", "--hard", base)
        return origin.run_git("diff", "-M", base, origin.commit_files(files))

    return commit_and_diff


@pytest.mark.parametrize(
    ("path", "line", "expected"),
    [
        ("new b.txt", 1, None),
        ("new b.txt", 9, (QUOTED_PATH, 9)),
        ("new b.txt", 10, (QUOTED_PATH, None)),
        ("new b.txt", 11, (QUOTED_PATH, None)),
        ("new b.txt", 12, (QUOTED_PATH, 11)),
        ("new b.txt", 20, None),
        ("added", 1, ("added", None)),
        ("app.py", 1, None),
    ],
)
def test_line_has_a_position_only_if_the_diff_contains_it(create_diff, path, line, expected):
    edited_content = BASE_FILES[QUOTED_PATH].replace("-- 10\n", "++ a\n++ b\n")
    diff = create_diff({QUOTED_PATH: None, "new b.txt": edited_content, "added": "x\n"})
    assert find_diff_position(diff, path, line) == expected


def test_only_a_line_feed_ends_a_line(create_diff):
    diff = create_diff({"added": "a\r\nb\f+c\r+d\nno final newline"})
    assert find_diff_position(diff, "added", 3) == ("added", None)
    assert find_diff_position(diff, "added", 4) is None


def test_diff_that_is_truncated_inside_a_hunk_is_parsed(create_diff):
    diff = create_diff({"added": "a\nb\nc\n"}).removesuffix("+c") + "[… the diff is cut at 100 bytes]\n"
    assert find_diff_position(diff, "added", 2) == ("added", None)
    assert find_diff_position(diff, "added", 3) is None


@pytest.mark.parametrize(
    ("files", "expected_text"),
    [
        ({"tests/test_a.py": None}, "`tests/test_a.py`: the test file is deleted."),
        ({"tests/test_a.py": None, "tests/old_a.py": PYTHON_SOURCE}, "may no longer run"),
        ({"tests/test_a.py": SUM_TEST + "\n"}, "1 test removed (`test_tax`)"),
        (
            {"tests/test_a.py": PYTHON_SOURCE.replace("    assert total() ==", "    # assert total() ==")},
            "1 assertion removed",
        ),
        ({"tests/test_a.py": "@pytest.mark.xfail\n" + PYTHON_SOURCE}, "newly skipped"),
        ({"tests/test_a.py": PYTHON_SOURCE.replace("== 3", "is not None")}, "looser"),
        ({"tests/test_a.py": PYTHON_SOURCE.replace("== 3", "== 3 or True")}, "cannot fail"),
        ({"a.test.ts": JS_SOURCE.replace("it(", "it.skip(")}, "newly skipped"),
        ({"a.test.ts": JS_SOURCE.replace("it(", "it.only(")}, "focused"),
        ({"a.test.ts": JS_SOURCE.replace("toBe(3)", "toBeDefined()")}, "looser"),
        ({"a_test.go": GO_SOURCE.replace("\tif", '\tt.Skip("later")\n\tif')}, "newly skipped"),
        ({"src/lib.rs": RUST_SOURCE.partition("\n#")[0]}, "1 test removed (`sums`)"),
        ({"SumTest.java": JAVA_SOURCE.replace("  @Test\n", "")}, "1 test removed (`adds`)"),
    ],
)
def test_weakened_test_is_reported(create_diff, files, expected_text):
    [warning] = find_weakened_tests(create_diff(files))
    assert expected_text in warning


@pytest.mark.parametrize(
    "files",
    [
        {"tests/test_a.py": PYTHON_SOURCE.replace("test_tax", "test_vat").replace("== 3", "== 4")},
        {"tests/test_a.py": SUM_TEST + "\n", "tests/test_b.py": TAX_TEST},
        {"tests/test_a.py": None, "tests/unit/test_a.py": PYTHON_SOURCE},
        {"tests/test_a.py": PYTHON_SOURCE.replace("    ", "\t").replace("\n", "\r\n")},
        {"tests/test_a.py": PYTHON_SOURCE + "    assert tax(2) is not None\n    rows.skip(1)\n"},
        {"tests/data.json": None, "app.py": "", "src/lib.rs": RUST_SOURCE.replace("    assert!(ready());\n", "")},
    ],
)
def test_ordinary_change_is_not_reported(create_diff, files):
    assert find_weakened_tests(create_diff(files)) == []

"""Every role runs on a source distribution from PyPI, with its own test suite and one injected bug."""

import hashlib
import io
import re
import tarfile

import httpx
import pytest

from kit_simulator.model import call_tool, select_next_reply
from tests.support.system_harness import call_set_status

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

INDEX_URL = "https://pypi.org/simple/inflection/"
ARCHIVE_FILENAME = "inflection-0.5.1.tar.gz"
ARCHIVE_SHA256 = "1a29730d366e996aaacffb2f1f1cb9593dc38e2ddd30c91250c6dde09ea9b417"
MODULE_PATH = "inflection/__init__.py"
CORRECT_CODE = "in (11, 12, 13):"
BUGGY_CODE = "in (11, 12):"
PROJECT_CONFIG = """export default {
  setup: "python3 -m venv .venv && .venv/bin/pip install -e . pytest",
  test: "pytest -q --junitxml=report.xml",
  junit: "report.xml",
  env: { PATH: "/workspace/repo/.venv/bin:$PATH" },
}
"""
TASK_DESCRIPTION = "It says 13rd.\n\n## Acceptance criteria\n\n- The ordinal of 13 is 13th\n"
PROOF_TEST_ID = "test_inflection.py::test_ordinalize"
PROOF_ROW_PATTERN = r"\| The ordinal of 13 is 13th \| .*test_ordinalize.* \| failed \| passed \| proven \|"


def download_archive():
    with httpx.Client(follow_redirects=True, timeout=60) as client:
        index_response = client.get(INDEX_URL).raise_for_status()
        archive_link = re.search(rf'href="([^"#]*{re.escape(ARCHIVE_FILENAME)})', index_response.text)[1]
        archive_bytes = client.get(index_response.url.join(archive_link)).raise_for_status().content
    assert hashlib.sha256(archive_bytes).hexdigest() == ARCHIVE_SHA256
    return archive_bytes


@pytest.fixture(scope="module")
def project_files():
    """Return the archive's files by path, with the bug injected and a configuration added."""
    with tarfile.open(fileobj=io.BytesIO(download_archive())) as archive:
        files = {
            member.name.partition("/")[2]: archive.extractfile(member).read().decode()
            for member in archive
            if member.isfile() and not re.search("egg-info|__pycache__", member.name)
        }
    assert files[MODULE_PATH].count(CORRECT_CODE) == 1
    files[MODULE_PATH] = files[MODULE_PATH].replace(CORRECT_CODE, BUGGY_CODE)
    return files | {".slopkit/config.ts": PROJECT_CONFIG, ".gitignore": "__pycache__/\nreport.xml\n"}


def respond_as_developer(conversation):
    return select_next_reply(
        conversation,
        call_tool("shell", command="command -v pytest; pytest -q | tail -n 1"),
        call_tool("edit", path=MODULE_PATH, old=BUGGY_CODE, new=CORRECT_CODE),
        call_tool("shell", command="git commit -am 'Say 13th'"),
        call_set_status("review"),
    )


def respond_as_tester(conversation):
    command = f"pytest -q --junitxml=report.xml {PROOF_TEST_ID}"
    return select_next_reply(
        conversation,
        call_tool("prove_criterion", criterion="1", test=PROOF_TEST_ID, command=command),
        call_set_status("approved"),
    )


ROLE_SCRIPTS = frozendict(developer=respond_as_developer, tester=respond_as_tester)


def test_merge_request_fixes_bug_and_proves_criterion(create_system, project_files):
    system = create_system(project_files)
    system.role_scripts.update(ROLE_SCRIPTS)
    merge_request = system.open_merge_request(["kit::task"], title="Draft: Say 13th", description=TASK_DESCRIPTION)
    system.drain_queue(timeout=800)

    assert merge_request.status == "approved", merge_request.bot_notes
    assert merge_request.approvers == ["agency"]
    assert merge_request.get_gate_status() == "success"
    first_test_output = next(
        conversation.tool_calls[0].result
        for conversation in system.conversations
        if conversation.role == "developer" and conversation.tool_calls
    )
    assert "/workspace/repo/.venv/bin/pytest" in first_test_output
    assert re.search(r"\d+ failed, \d+ passed", first_test_output)
    assert CORRECT_CODE in merge_request.read_file(MODULE_PATH)
    status_note = merge_request.status_note
    assert re.search(rf"clean checkout of {merge_request.head_sha[:8]}: passed \(\d\d\d passed\)", status_note)
    assert re.search(PROOF_ROW_PATTERN, status_note)
    setup_entries = system.execute_sql("SELECT text FROM transcript WHERE text LIKE '%Successfully installed%pytest%'")
    assert len(setup_entries) == 1


def test_kit_try_detects_and_fixes_bug(local_clone, project_files):
    local_clone.commit_files(project_files)
    local_clone.write_files({"thing.md": f"# Say 13th\n\n{TASK_DESCRIPTION}"})
    local_clone.role_scripts.update(ROLE_SCRIPTS)
    check_result = local_clone.run_cli("try", "--check")
    assert check_result.exit_code == 1
    assert "FAILED test_inflection.py::test_ordinalize[13-13th]" in check_result.stdout

    task_result = local_clone.run_cli("try", "thing.md", "--json")
    assert task_result.exit_code == 0, task_result.stderr
    [proof] = task_result.json["proofs"]
    assert proof["before"] == "failed"
    assert proof["after"] == "passed"
    local_clone.run_git("merge", "--ff-only", task_result.json["branch"])
    assert local_clone.run_cli("try", "--check").exit_code == 0

"""Runs the overlay's installer on a minimal copy of GitLab's directory layout, and renders its partials with Haml."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from kit_core.domain.config import Config
from kit_core.domain.label_state import LabelState
from kit_core.domain.merge_request_state import MergeRequestState
from kit_core.domain.status import Status
from kit_core.domain.usage import UsageTotal
from kit_core.messages.status_note import TurnLink, format_status_note
from kit_core.text.markers import add_marker

INSTALLER = Path(__file__).parents[3] / "gitlab-overlay/install.sh"
SIDEBAR_PARTIAL, PANE_PARTIAL = "shared/issuable/sidebar", "projects/merge_requests/reports_tab_pane"
HOOK_FILE = "app/views/shared/issuable/_sidebar_weight.html.haml"
SIDEBAR_FILE = "app/views/shared/issuable/_sidebar.html.haml"
PANE_FILE = "app/views/projects/merge_requests/_reports_tab_pane.html.haml"
GITLAB_FILES = {
    "VERSION": "19.4.2\n",
    SIDEBAR_FILE: "%form\n  = render_if_exists 'shared/issuable/sidebar_weight', issuable_sidebar: issuable_sidebar\n",
    PANE_FILE: '= render "projects/merge_requests/tabs/pane", id: "reports" do\n  #js-reports-tab\n',
    "app/views/projects/merge_requests/tabs/_pane.html.haml": "%main\n  = yield\n",
}
INSTALL_ARGUMENTS = ("install", "--console-url", "https://kit.example/", "--bot", "@kit-bot")


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def snapshot_directory(root):
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mode) for path in root.rglob("*")}


def run_installer(root, *arguments):
    return subprocess.run([INSTALLER, *arguments, "--root", root], text=True, capture_output=True)


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "gitlab rails"
    write_files(root, GITLAB_FILES)
    return root


def test_install_is_idempotent_and_uninstall_restores_every_file(root):
    before = snapshot_directory(root)
    assert "not installed" in run_installer(root, "check").stdout
    assert snapshot_directory(root) == before
    assert run_installer(root, *INSTALL_ARGUMENTS).returncode == 0
    installed = snapshot_directory(root)
    assert installed != before
    assert "is installed" in run_installer(root, "check").stdout
    assert run_installer(root, *INSTALL_ARGUMENTS).returncode == 0
    assert snapshot_directory(root) == installed
    assert run_installer(root, "uninstall").returncode == 0
    assert snapshot_directory(root) == before


def test_uninstall_after_a_gitlab_upgrade_keeps_the_newer_files(root):
    run_installer(root, *INSTALL_ARGUMENTS)
    write_files(root, {"VERSION": "20.0.0", PANE_FILE: "%p newer\n"})
    assert run_installer(root, "uninstall").returncode == 0
    assert (root / PANE_FILE).read_text() == "%p newer\n"
    assert not (root / HOOK_FILE).exists()


@pytest.mark.parametrize(
    ("files", "options", "expected_error"),
    [
        ({"VERSION": "18.11.0"}, (), "this is 18.11.0"),
        ({"VERSION": "19.10.0"}, (), "this is 19.10.0"),
        ({"VERSION": "19.4.2-ee"}, (), "Enterprise"),
        ({SIDEBAR_FILE: "%aside\n"}, (), "does not have the place"),
        ({HOOK_FILE: "%p Another overlay\n"}, (), "not the overlay's"),
        ({}, ("--console-url", "https://kit.example/?token=abc"), "no token"),
        ({}, ("--bot", 'a"b'), "username"),
    ],
)
def test_unsupported_installation_or_option_is_rejected_before_any_write_files(root, files, options, expected_error):
    write_files(root, files)
    before = snapshot_directory(root)
    result = run_installer(root, *INSTALL_ARGUMENTS, *options)
    assert result.returncode == 2
    assert snapshot_directory(root) == before
    assert expected_error in result.stderr


def test_unrecognized_reports_tab_is_not_modified(root):
    write_files(root, {PANE_FILE: GITLAB_FILES[PANE_FILE] + "%footer\n"})
    assert "sidebar alone" in run_installer(root, *INSTALL_ARGUMENTS).stdout
    assert "kit_agency" not in (root / PANE_FILE).read_text()
    assert (root / HOOK_FILE).exists()


@pytest.fixture
def render(root):
    if not shutil.which("ruby") or subprocess.run(["ruby", "-rhaml", "-e", ""], capture_output=True).returncode:
        pytest.skip("needs Ruby and Haml (Debian: ruby-haml)")
    run_installer(root, *INSTALL_ARGUMENTS)

    def render_partial(partial, labels=("kit::task",), **fields):
        render_input = {"views": str(root / "app/views"), "partial": partial, "type": "merge_request", "notes": []}
        render_input = json.dumps({**render_input, "labels": labels, **fields})
        script = Path(__file__).with_name("render.rb")
        return subprocess.run(
            ["ruby", script], input=render_input, text=True, stdout=subprocess.PIPE, check=True
        ).stdout

    return render_partial


def build_status_note(author_id, *turns, console_url="https://kit.example", plan=""):
    text = format_status_note(
        LabelState(status=Status.REVIEW),
        MergeRequestState(plan=plan),
        Config(),
        activity="",
        usage=UsageTotal(),
        turns=turns,
        console_url=console_url,
    )
    return {"author_id": author_id, "note": add_marker(text, {"note": "status", "patch": "abc"})}


@pytest.mark.parametrize(
    ("labels", "merged", "expected_text"),
    [
        (["kit::task", "status::planning"], False, "add the label design::approved"),
        (["kit::task", "design::approved"], False, "By the label"),
        (["kit::spec", "design::approved"], False, "Merging it approves"),
        (["kit::epic"], True, "By the merge"),
    ],
)
def test_sidebar_shows_design_approval(render, labels, merged, expected_text):
    assert expected_text in render(SIDEBAR_PARTIAL, labels, merged=merged)


def test_other_merge_requests_and_issues_are_unchanged(render):
    assert (
        render(SIDEBAR_PARTIAL, ["bug"]).split()
        == render(SIDEBAR_PARTIAL, type="issue").split()
        == ["<form>", "</form>"]
    )


@pytest.mark.parametrize("console_url", ["https://kit.example", None])
def test_reports_tab_links_only_the_transcripts_in_the_bots_status_note(render, console_url):
    forged = "<script>\nTranscripts: [x](https://elsewhere.example/jobs/9)"
    notes = [
        build_status_note(2, TurnLink(8, "planner")),
        build_status_note(1, TurnLink(3, "developer"), TurnLink(4, "reviewer"), console_url=console_url, plan=forged),
    ]
    page = render(PANE_PARTIAL, notes=notes)
    links = [f"https://kit.example/{path}" for path in ("jobs/3", "jobs/4", "projects/7/merge_requests/12")]
    assert re.findall(r"href=.([^'\"]+)", page) == links
    assert re.search(r"<main>.*js-reports-tab.*Developer, job 3.*</main>", page, re.S)
    assert "<script" not in page


def test_error_in_the_overlay_does_not_break_the_page(render):
    page = render(PANE_PARTIAL, notes=None)
    assert "js-reports-tab" in page
    assert "transcripts" not in page

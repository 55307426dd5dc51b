"""An end-to-end test of the web console in Chromium, against a running installation."""

import subprocess
import sys
import threading
from urllib.parse import urlsplit

from playwright.sync_api import expect

from kit_simulator.model import call_tool, select_next_reply
from tests.support.system_harness import call_git_commit, call_set_status
from tests.support.web_data import XSS_PAYLOAD

FIRST_COMMAND = "echo first command"
PHONE_WIDTH_PIXELS = 360


class BlockingDeveloperScript:
    """A developer's model script that blocks after each of its first two tool calls, until the test releases it."""

    def __init__(self):
        self.release_events = [threading.Event(), threading.Event()]
        self.shell_calls = [
            call_tool("shell", command=FIRST_COMMAND),
            call_tool("shell", command=f"cat <<'E'\n{XSS_PAYLOAD}\nE"),
        ]

    def __call__(self, conversation):
        final_calls = (call_git_commit(), call_set_status("review", XSS_PAYLOAD))
        is_resumed_session = FIRST_COMMAND in conversation.text and len(conversation.prompts) > 1
        if is_resumed_session:
            return select_next_reply(conversation, *final_calls)
        call_count = len(conversation.tool_calls)
        if 0 < call_count <= len(self.release_events):
            assert self.release_events[call_count - 1].wait(120)
        return select_next_reply(conversation, *self.shell_calls, *final_calls)


def test_user_signs_in_follows_pauses_and_resumes_a_job(create_system, start_console, browser_page, browser, tmp_path):
    system = create_system()
    system.role_scripts["developer"] = developer_script = BlockingDeveloperScript()
    console = start_console(system.gitlab, clock=system.clock)
    merge_request = system.open_merge_request(labels=["kit::task", "status::developing"])
    try:
        sign_in(browser_page, console.operator_url, "maintainer")
        browser_page.locator("#running").get_by_role("link", name="A task").click()
        assert_refresh_preserves_page_state(browser_page, developer_script.release_events[0])
        browser_page.get_by_role("button", name="Pause").press("Enter")
        expect(browser_page.locator("#state")).to_have_text("paused")
        expect(browser_page.locator(".callout")).to_contain_text("Paused by maintainer")
    finally:
        for event in developer_script.release_events:
            event.set()

    browser_page.get_by_role("button", name="Resume").click()
    expect(browser_page.locator("#state")).to_have_text("done")
    expect(browser_page.locator("#transcript")).to_contain_text("mr_set_status")
    expect(browser_page.locator(".tool_call", has_text=FIRST_COMMAND)).to_have_count(1)
    job_url = browser_page.url
    browser_page.locator(".node.is-passed").first.click()
    expect(browser_page.locator("#stage")).to_contain_text(XSS_PAYLOAD)
    assert browser_page.title().endswith("Kit Agency")  # the payload would change the title

    system.drain_queue()
    public_console_url = system.installation.console_url.partition("/?token=")[0]
    assert f"({public_console_url}/jobs/" in merge_request.status_note
    assert "token=" not in merge_request.status_note

    with browser.new_context() as context:
        guest_page = context.new_page()
        sign_in(guest_page, job_url, "guest")
        expect(guest_page.locator("h1")).to_have_text("Not Found")

    paths = ("", "/board", "/insights", f"/projects/{system.project.id}", urlsplit(job_url).path)
    assert_pages_fit_phone_width(browser_page, [console.url + path for path in paths])

    browser_page.keyboard.press("/")
    browser_page.keyboard.type(f"!{merge_request.iid}\n")
    expect(browser_page.locator("h1")).to_contain_text("approved")
    assert_report_is_self_contained(browser_page, tmp_path / "report.html")


def sign_in(page, url, username):
    page.goto(url)
    page.get_by_role("button", name=username).click()


def assert_refresh_preserves_page_state(page, release_event):
    """Assert that the entries that arrive after `release_event` leave the open elements and the focus unchanged."""
    expect(page.locator("#transcript")).to_contain_text(FIRST_COMMAND)
    expect(page.locator(".node.is-running")).to_have_count(1)
    page.locator(".tool_result summary").first.press("Enter")
    page.locator("#more summary").press("Enter")

    release_event.set()
    expect(page.locator(".tool_result").nth(1)).to_contain_text(XSS_PAYLOAD)
    expect(page.locator("details[open]")).to_have_count(2)
    expect(page.locator("#more summary")).to_be_focused()


def assert_pages_fit_phone_width(page, urls):
    page.set_viewport_size({"width": PHONE_WIDTH_PIXELS, "height": 700})
    for url in urls:
        page.goto(url)
        assert page.evaluate("() => document.documentElement.scrollWidth") <= PHONE_WIDTH_PIXELS, url


def assert_report_is_self_contained(page, report_path):
    """Write the report on the current URL of `page`, and assert that it renders with styles and no other request."""
    subprocess.run([sys.executable, "-m", "kit_console", "report", page.url, "-o", report_path], check=True)
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(report_path.as_uri())
    expect(page.locator(".transcript", has_text=XSS_PAYLOAD)).to_have_count(1)
    assert requested_urls == [report_path.as_uri()]
    assert page.locator(".card").first.evaluate("card => getComputedStyle(card).borderRadius") == "12px"

"""Fixtures that serve the web console in a thread and open it in Chromium."""

import asyncio
import shutil
import socket
import threading
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager

import pytest
lazy from playwright.sync_api import expect, sync_playwright

from kit_console.web.server import serve_console
from kit_console.web.settings import ConsoleSettings
from kit_core.store.db import Database
from tests.support.job_queue import NOW

THREAD_TIMEOUT_SECONDS = 60


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serve_console_in_thread(database_url, settings, port, clock):
    """Yield the `ConsoleAddress` of a console that runs in its own thread and event loop."""
    address_future, stop_event = Future(), threading.Event()

    async def serve_until_stopped():
        db = Database(database_url)
        try:
            async with serve_console(db, settings, clock, "127.0.0.1", port) as address:
                address_future.set_result(address)
                await asyncio.to_thread(stop_event.wait)
        except Exception as error:
            address_future.set_exception(error)
        await db.close()

    thread = threading.Thread(target=lambda: asyncio.run(serve_until_stopped()))
    thread.start()
    try:
        yield address_future.result(THREAD_TIMEOUT_SECONDS)
    finally:
        stop_event.set()
        thread.join(THREAD_TIMEOUT_SECONDS)


@pytest.fixture
def start_console(database_url):
    """Return a function that starts a console under the prefix `path`, with OAuth sign-in if `gitlab` is passed."""
    with ExitStack() as stack:

        def start_console(gitlab=None, path="", clock=lambda: NOW, **setting_values):
            port = find_free_port()
            console_url = f"http://127.0.0.1:{port}{path}"
            if gitlab:
                application = gitlab.add_oauth_application(f"{console_url}/auth/callback")
                setting_values |= {
                    "oauth_client_id": application.client_id,
                    "oauth_client_secret": application.client_secret,
                    "gitlab_url": gitlab.url,
                }
            settings = ConsoleSettings(console_url=console_url, **setting_values)
            return stack.enter_context(serve_console_in_thread(database_url, settings, port, clock))

        yield start_console


@pytest.fixture(scope="module")
def browser():
    chromium_path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium_path:
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path)


@pytest.fixture
def browser_page(browser):
    """Yield a page. The test fails on a script error or a violation of the content security policy."""
    errors = []

    def record_policy_violation(message):
        if "Content Security Policy" in message.text:
            errors.append(message.text)

    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", record_policy_violation)
        yield page
    assert errors == []

"""Runs the demo and takes screenshots of the console: the README's image or, with --all, every page in three variants.

python scripts/screenshot.py [--all DIRECTORY]

Requires chromium on PATH.
"""

import argparse
import asyncio
import shutil
import sys
import threading
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Page, sync_playwright

from kit_console.demo.environment import DemoEnvironment, start_demo_environment
from kit_console.demo.scenario import run_demo_scenario
from kit_console.process import run_until_signal

README_IMAGE_PATH = Path(__file__).parent.parent / "docs/images/console.png"
DESKTOP_OPTIONS = frozendict(viewport={"width": 1280, "height": 860}, reduced_motion="reduce")
BROWSER_OPTIONS_BY_VARIANT = frozendict(
    light=DESKTOP_OPTIONS,
    dark={**DESKTOP_OPTIONS, "color_scheme": "dark"},
    phone={"viewport": {"width": 390, "height": 800}},
)


def get_console_base_url(environment: DemoEnvironment) -> str:
    """Return the console's URL without its access token."""
    return environment.installation.console_url.partition("/?")[0]


def get_project_url(environment: DemoEnvironment) -> str:
    return f"{get_console_base_url(environment)}/projects/{environment.project.id}"


def open_developer_job(browser: Browser, environment: DemoEnvironment, **browser_options: Any) -> Page:
    """Sign in with a new browser context, and open the first merge request's first developer job."""
    page = browser.new_context(**browser_options).new_page()
    page.goto(environment.installation.console_url)
    page.goto(f"{get_project_url(environment)}/merge_requests/1")
    page.get_by_role("link", name="Developer · develop").last.click()
    page.wait_for_selector(".transcript")
    return page


def build_page_urls(environment: DemoEnvironment, job_url: str) -> dict[str, str]:
    base_url = get_console_base_url(environment)
    project_url = get_project_url(environment)
    return {
        "overview": base_url,
        "board": f"{base_url}/board",
        "jobs": f"{base_url}/jobs",
        "insights": f"{base_url}/insights",
        "project": project_url,
        "merge_requests": f"{project_url}/merge_requests/1",
        "specs": f"{project_url}/specs/checkout",
        "flows": f"{project_url}/flows/split",
        "job": job_url,
        "stage": f"{job_url}?stage=build",
    }


def capture_screenshots(environment: DemoEnvironment, chromium_path: str, output_directory: Path | None) -> None:
    """Write a screenshot of every page and variant to `output_directory`, or only the README's image if it is None."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path)
        if output_directory is None:
            page = open_developer_job(browser, environment, **DESKTOP_OPTIONS, device_scale_factor=1.5)
            page.screenshot(path=README_IMAGE_PATH)
            return
        for variant, browser_options in BROWSER_OPTIONS_BY_VARIANT.items():
            page = open_developer_job(browser, environment, **browser_options)
            for page_name, url in build_page_urls(environment, page.url).items():
                page.goto(url)
                page.screenshot(path=output_directory / f"{page_name}-{variant}.png", full_page=True)


async def run_demo_and_capture(chromium_path: str, output_directory: Path | None) -> None:
    async with start_demo_environment(None) as environment:
        await asyncio.to_thread(run_demo_scenario, environment, threading.Event())
        await asyncio.to_thread(capture_screenshots, environment, chromium_path, output_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", type=Path, metavar="DIRECTORY", dest="output_directory")
    arguments = parser.parse_args()
    chromium_path = shutil.which("chromium") or sys.exit("chromium is not on PATH")
    run_until_signal(lambda _: run_demo_and_capture(chromium_path, arguments.output_directory), is_quiet=True)


if __name__ == "__main__":
    main()

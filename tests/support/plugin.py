"""Registers the fixtures of `tests.support` and configures logging."""

import structlog

pytest_plugins = [
    "tests.support.agent",
    "tests.support.checkout",
    "tests.support.cli",
    "tests.support.database",
    "tests.support.disk",
    "tests.support.hosted_project",
    "tests.support.local_clone",
    "tests.support.sandbox",
    "tests.support.simulator",
    "tests.support.sync_project",
    "tests.support.system_harness",
    "tests.support.web_console",
]

# By default structlog renders each traceback and its local variables with Rich, which takes seconds.
structlog.configure(
    [
        *structlog.get_config()["processors"][:-1],
        structlog.dev.ConsoleRenderer(colors=False, exception_formatter=structlog.dev.plain_traceback),
    ]
)

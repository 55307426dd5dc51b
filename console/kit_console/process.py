"""Runs the event loop of a long-running command, with logging and signal handling."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable

from kit_core import logs


def run_until_signal(main: Callable[[asyncio.Event], Awaitable[None]], *, is_quiet: bool = False) -> None:
    """Configure logging and run `main`, passing it an event that is set on SIGTERM or SIGINT.

    `is_quiet` changes the default log level to `warning`.
    """
    if is_quiet:
        os.environ.setdefault("KIT_LOG_LEVEL", "warning")
    logs.configure_logging()

    async def run_with_signal_handlers() -> None:
        stop_event = asyncio.Event()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
        await main(stop_event)

    # Not uvloop, which cannot start the process groups that git and sandboxes require.
    asyncio.run(run_with_signal_handlers())

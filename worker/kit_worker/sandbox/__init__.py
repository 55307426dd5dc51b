"""Runs agents' commands in isolation: without credentials or a network, connected to the worker by one byte stream.

`lifecycle.start_sandbox` is the entry point. A backend starts `guest/helper.py` in the sandbox and provides the
stream, `multiplexer` divides the stream into channels, and `remote` implements `interface.Sandbox` on those channels.
"""

from kit_worker.sandbox.settings import SandboxSettings

__all__ = ["SandboxSettings"]

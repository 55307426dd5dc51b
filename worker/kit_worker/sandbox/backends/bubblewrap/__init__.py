"""The default sandbox backend, which uses Linux namespaces on the worker's host."""

from kit_worker.sandbox.backends.bubblewrap.backend import BubblewrapBackend

__all__ = ["BubblewrapBackend"]

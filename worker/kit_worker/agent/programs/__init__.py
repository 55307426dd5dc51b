"""Runs agent programs in the sandbox, and serves them the model gateway and the worker's tools."""

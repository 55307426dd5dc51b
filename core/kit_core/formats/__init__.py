"""Parsers and validators for the files under `.slopkit/`. `loader` is the entry point."""

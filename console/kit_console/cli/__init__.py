"""The `kit` command line: one module per command, each with a `register_commands` function.

`kit --help` imports every module here, so anything slow to import must be a `lazy import`. Typer evaluates the
annotations and defaults of command functions, so those must not refer to a lazily imported name.
"""

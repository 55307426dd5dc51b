"""Runs one turn of an agent, in the built-in loop or as a program in the sandbox."""

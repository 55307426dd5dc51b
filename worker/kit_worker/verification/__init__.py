"""Interprets the results of test commands."""

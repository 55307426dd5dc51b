"""Loads the plugin that all tests share."""

import pytest

# Support modules import each other, so they are registered for assertion rewriting before any is imported.
pytest.register_assert_rewrite("tests.support")

pytest_plugins = ["tests.support.plugin"]

"""The format and the redaction of log output."""

import json
import os
import subprocess
import sys

import pytest

SCRIPT = """
import logging, os, structlog
from kit_core import logs
logs.configure_logging()
structlog.contextvars.bind_contextvars(job_id=7)
secret = os.environ["KIT_GITLAB_TOKEN"]
try:
    raise ValueError(secret)
except ValueError:
    structlog.get_logger().exception("structlog event", nested={"token": secret}, name="\\udc80")
logging.getLogger("library").warning("library event %s", secret)
structlog.get_logger().debug("below the log level")
"""


@pytest.mark.parametrize("log_format", ["auto", "TEXT"])
def test_logs_include_job_id_and_redact_secrets(log_format):
    env = {**os.environ, "KIT_GITLAB_TOKEN": 'a "quoted" \\ é hunter22', "KIT_LOG_FORMAT": log_format}
    output = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True, check=True).stderr
    assert "hunter22" not in output
    assert output.count("[redacted]") == 3
    if log_format == "auto":
        entries = [json.loads(line) for line in output.splitlines()]
        assert [entry["level"] for entry in entries] == ["error", "warning"]
        assert [entry["job_id"] for entry in entries] == [7, 7]
    else:
        assert output.count("job_id=7") == 2

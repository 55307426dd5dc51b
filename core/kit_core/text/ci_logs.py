"""Extracts the part of a CI job's log that explains its failure."""

import re

_ERROR_KEYWORD = re.compile(r"\b(?:error|failed|failure|panic|traceback|assert\w*|exception)\b", re.IGNORECASE)
# GitLab Runner prints one of these lines after the job's `script` has ended.
_CLEANUP_START = re.compile(
    r"^(?:Running after_script|Uploading artifacts|Cleaning up project directory)", re.MULTILINE
)


def extract_failure_excerpt(log: str, *, line_count: int = 80, max_line_length: int = 400) -> str:
    """Return the last `line_count` non-blank lines of the script output in `log`, each cut to `max_line_length`.

    They are preceded by up to `line_count // 4` earlier lines that contain an error keyword.
    """
    cleanup_match = _CLEANUP_START.search(log)
    script_output = log[: cleanup_match.start()] if cleanup_match else log
    lines = [line[:max_line_length] for line in script_output.splitlines() if line.strip()]
    earlier_lines, last_lines = lines[:-line_count], lines[-line_count:]
    error_lines = [line for line in earlier_lines if _ERROR_KEYWORD.search(line)][: line_count // 4]
    omission_marker = ["[…]"] if len(lines) > line_count else []
    return "\n".join([*error_lines, *omission_marker, *last_lines])

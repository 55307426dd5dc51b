"""Replaces secrets and credentials in text, bytes and JSON before they are stored or published."""

from collections.abc import Collection, Iterable
from typing import Any

from kit_core.text.credentials import find_credential_spans
from kit_core.text.secrets import Span, find_secret_spans, find_token_spans

REDACTED = "[redacted]"


def _replace_spans(text: str, spans: Iterable[Span]) -> str:
    """Replace each of `spans` with `REDACTED`. Overlapping spans are merged."""
    parts: list[str] = []
    index = 0
    for start, end in sorted(spans):
        if start >= index:
            parts += [text[index:start], REDACTED]
        index = max(index, end)
    return "".join([*parts, text[index:]])


def sanitize_text(text: str) -> str:
    """Remove NUL characters from `text` and replace lone surrogates, since Postgres can store neither."""
    return text.encode(errors="replace").decode().replace("\0", "")


def redact_secrets(text: str, secrets: Collection[str]) -> str:
    """Apply `sanitize_text` to `text`, then replace the operator's `secrets` and tokens in well-known formats."""
    text = sanitize_text(text)
    return _replace_spans(text, [*find_secret_spans(text, secrets), *find_token_spans(text)])


def redact_bytes(data: bytes, secrets: Collection[str]) -> bytes:
    """Replace `secrets` in `data`, which may be binary, and keep every other byte."""
    text = data.decode(errors="surrogateescape")
    return _replace_spans(text, find_secret_spans(text, secrets)).encode(errors="surrogateescape")


def redact_credentials(text: str, secrets: Collection[str]) -> str:
    """Apply `redact_secrets` to `text`, and also replace credentials whose values are not among `secrets`.

    Use it for text that is copied into git or GitLab. Call it before truncating `text`, since a partial credential
    is not detected.
    """
    text = redact_secrets(text, secrets)
    return _replace_spans(text, find_credential_spans(text))


def has_credential(text: str, secrets: Collection[str]) -> bool:
    """Return whether `redact_credentials` replaces a part of `text`."""
    return redact_credentials(text, secrets) != sanitize_text(text)


def redact_json(value: Any, secrets: Collection[str]) -> Any:
    """Apply `redact_secrets` to every string in the JSON `value`, including object keys."""
    if isinstance(value, dict):
        return {redact_secrets(str(key), secrets): redact_json(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_json(item, secrets) for item in value]
    return redact_secrets(value, secrets) if isinstance(value, str) else value

"""Finds the operator's secrets, whose values are known, and tokens in the formats that the operator's secrets have."""

import base64
import re
from collections.abc import Collection, Iterator
from functools import cache, lru_cache
from math import ceil
from urllib.parse import quote

lazy from zxcvbn.frequency_lists import FREQUENCY_LISTS

from kit_core.text.markdown import escape_inline_syntax

type Span = tuple[int, int]

# zxcvbn's lists have English words, names and common passwords, but few technical terms.
_TECHNICAL_WORDS = """admin api app auth changeme config dev elasticsearch env gitlab keycloak kubernetes localhost
    mariadb minio mongodb mysql postgres postgresql prod rabbitmq readonly redis repo sql url"""
_MAX_IDENTIFIER_LENGTH = 19  # a longer value does not occur inside an identifier by coincidence
_MIN_EMBEDDED_BASE64_BYTES = 8  # a shorter fragment could occur in other base64 data by coincidence
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_CONTEXT_LENGTH = 32
# These patterns are searched in the `_CONTEXT_LENGTH` characters before a match.
_PASSWORD_CONTEXT = re.compile(
    r"""(?:pass(?:word|wd|phrase)?|pwd|secret|token|api_?key)\\?["']?\s*[:=]\s*\\?["']?\Z|--password[ =]\Z|\s-p\Z""",
    re.IGNORECASE,
)
_IDENTIFIER_END = re.compile(r"\w\Z")
_ESCAPE_END = re.compile(r"(?:\\[nrt]|\\u[0-9a-fA-F]{4}|%[0-9a-fA-F]{2}|\[[\d;]*m|\s-p)\Z")
_TOKEN_PREFIX = re.compile(r"gl(?:pat|ptt|dt|rt|cbt|oas)-|sk-(?:ant|proj)-|whsec_")
_TOKEN_BODY = re.compile(r"(?<=-)(?=[\w.-]{20})[\w-]++(?:\.[\w-]++)*+|(?<=_)[A-Za-z0-9+/=]{24,}", re.ASCII)
_SLUG_PART = r"(?:(?:[A-Z]?[a-z]++|[A-Z]++)\d{0,4}+|\d{1,8}+)"
_SLUG = re.compile(rf"{_SLUG_PART}(?:[-_.]{_SLUG_PART})*+")


@cache
def _load_dictionary() -> frozenset[str]:
    words = (word for word_list in FREQUENCY_LISTS.values() for word in word_list if word.isalpha())
    return frozenset((*words, *_TECHNICAL_WORDS.split()))


def is_common_word(value: str) -> bool:
    """Return whether `value` is a dictionary word, consecutive digits or a number of up to 3 significant digits."""
    if value.isdecimal():
        return len(value.rstrip("0")) <= 3 or value in "01234567890"
    return value.isalpha() and bool(_WORD.fullmatch(value)) and value.lower() in _load_dictionary()


def is_dictionary_identifier(value: str) -> bool:
    """Return whether `value` has only letters, digits and `_.-`, and 70% of its letters form dictionary words."""
    if not re.fullmatch(r"[\w.-]+", value, re.ASCII):
        return False
    words = _WORD.findall(value)
    known_length = sum(len(word) for word in words if len(word) > 2 and is_common_word(word))
    return known_length >= 0.7 * sum(map(len, words))


@lru_cache(maxsize=1024)
def _list_encodings(secret: str) -> frozenset[str]:
    """Return `secret` verbatim, percent-encoded, in base64 and with Markdown punctuation escaped."""
    data = secret.encode(errors="surrogateescape")
    encodings = {secret, quote(data, safe=""), base64.b64encode(data).decode(), escape_inline_syntax(secret)}
    if len(data) >= _MIN_EMBEDDED_BASE64_BYTES and not is_dictionary_identifier(secret):
        encodings |= {_encode_embedded_base64(data, offset) for offset in range(3)}
    return frozenset(encodings - {""})


def _encode_embedded_base64(data: bytes, offset: int) -> str:
    """Return the base64 characters that `data` alone determines when `offset` other bytes precede it.

    A credential is usually encoded with its neighbours, as in `user:SECRET` or with a final newline.
    """
    first_index, end_index = ceil(offset * 8 / 6), (offset + len(data)) * 8 // 6
    return base64.b64encode(bytes(offset) + data).decode()[first_index:end_index]


def _get_preceding_text(text: str, index: int) -> str:
    return text[max(0, index - _CONTEXT_LENGTH) : index]


def _continues_identifier(text: str, index: int) -> bool:
    """Return whether an identifier character precedes `index`. The end of `\\n`, `%3D` or `-p` does not count."""
    context = _get_preceding_text(text, index)
    return bool(_IDENTIFIER_END.match(context[-1:])) and not _ESCAPE_END.search(context)


def _is_disclosure(text: str, start: int, end: int) -> bool:
    """Return whether the secret at `text[start:end]` is a disclosure, rather than a coincidence in ordinary text."""
    value = text[start:end]
    if len(value) > _MAX_IDENTIFIER_LENGTH or not is_dictionary_identifier(value):
        return True
    next_character = text[end : end + 1]
    if _continues_identifier(text, start) or _IDENTIFIER_END.match(next_character):
        return False
    if not is_common_word(value):
        return True
    context = _get_preceding_text(text, start)
    return (context.endswith(":") and next_character == "@") or bool(_PASSWORD_CONTEXT.search(context))


def find_secret_spans(text: str, secrets: Collection[str]) -> Iterator[Span]:
    """Yield the span of each disclosure of one of `secrets` in `text`.

    A generated value matches anywhere. A short value made of words matches only as a whole identifier. A single
    common word matches only as the value of a password, since redacting it elsewhere would reveal it.
    """
    for secret in secrets:
        for encoding in _list_encodings(secret):
            start = text.find(encoding)
            while start >= 0:
                end = start + len(encoding)
                if is_disclosure := _is_disclosure(text, start, end):
                    yield start, end
                start = text.find(encoding, end if is_disclosure else start + 1)


def find_secrets(data: bytes, secrets: Collection[str]) -> Iterator[str]:
    """Yield each of `secrets` that `data` discloses. `data` may be binary."""
    for secret in secrets:
        is_present = any(encoding.encode(errors="surrogateescape") in data for encoding in _list_encodings(secret))
        if is_present and any(find_secret_spans(data.decode(errors="surrogateescape"), [secret])):
            yield secret


def find_token_spans(text: str) -> Iterator[Span]:
    """Yield the span of each GitLab, Anthropic, OpenAI or webhook token, but not of a slug with such a prefix."""
    index = 0
    while prefix := _TOKEN_PREFIX.search(text, index):
        index = prefix.end()
        if not _continues_identifier(text, prefix.start()) and (body := _TOKEN_BODY.match(text, index)):
            index = body.end()
            if not _SLUG.fullmatch(body[0]):
                yield prefix.start(), index

"""Detects credentials whose values are not known, such as a password that a user pasted into a comment.

Kingfisher's rules detect the tokens and private keys of specific providers. It runs offline and validates nothing.
It has no rule for a generic password, so those are detected here by their context.
"""

import re
from collections.abc import Iterator
from functools import cache

lazy from kingfisher_sdk import Rules, Scanner

from kit_core.text.secrets import Span, is_dictionary_identifier

# Some rules take quadratic time, so text is scanned in windows. The overlap exceeds the size of a private key.
_WINDOW_STEP_LENGTH = 32_768
_WINDOW_OVERLAP_LENGTH = 16_384
# These rules report placeholders, or a user name with its password. The patterns below cover their syntax.
_SUPERSEDED_RULE_IDS = (
    "betterleaks.generic-credential-uri",
    "betterleaks.curl-auth-",
    "betterleaks.mongodb-connection",
)
_PRIVATE_KEY_RULE_ID = "betterleaks.private-key"
_KEY_MATERIAL = re.compile(r"[A-Za-z0-9+/]{40}")
# Many rules require whitespace or a quote after a token, as in source code. In prose, punctuation follows it.
_PUNCTUATION = re.compile(r"[*,)\]>|]|[.:!?](?!\S)")
_ESCAPED_WHITESPACE = re.compile(r"\\[nrt]")

# Every quantifier is bounded, so each pattern takes linear time.
# A value is `quoted`, `bare` (ended by whitespace) or `delimited` (ended by the quote of an enclosing string).
_QUOTE = r"""\\?["'`]"""
_VALUE = (
    rf"""(?:[bu]?(?P<quote>{_QUOTE})(?P<quoted>\S{{1,256}}?)(?P=quote)"""
    r"""|(?P<bare>[^\s"'`]{1,256}+)(?!\S)|(?P<delimited>[^\s"'`\\]{1,256}+)(?=\\?["'`](?!\w)))"""
)
_ASSIGNMENT = re.compile(
    r"(?=[acempst])(?:(?P<password>pass(?:word|wd|phrase)|(?<![a-z])(?:pass|pwd|pw))|secret|token|credentials?"
    r"|(?:api|access|secret|private|auth|account|signing|encryption|master)[_ -]?key(?:_base)?)"
    rf"(?:{_QUOTE}\]?|\*\*)?"
    r"(?P<operator>(?:: ?str(?:ing)?)?[ \t]{0,32}(?:=>|:=|=|:(?:\*\*)?)[ \t]{0,32}| (?:is|was):? |>| )"
    rf"(?={_VALUE})",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"""://(?P<user>[^\s:/@"'`]{0,128}+):(?P<value>[^\s/"'`]{1,256})@(?=[\w\[])""")
_COMMAND_PASSWORD = re.compile(
    r"""(?:curl [^\n]{0,256}?(?<= )(?:-u ?|--user[ =])["']?(?P<user>[^\s:]{1,128}+):"""
    r"""|(?:mysql|mysqldump|mariadb) [^\n]{0,256}?(?<= )-p["']?|(?:sshpass|login[^\n]{0,256}?) -p ["']?)"""
    r"""(?P<value>[^\s"'`]{1,256})"""
)
_PREFIXED_TOKEN = re.compile(
    r"""(?=[abh])(?:authorization\\?["']?[:=] ?\\?["']?(?:basic|token) |bearer |hooks\.slack\.com/services/)"""
    r"(?P<value>[\w.~+/=-]{12,4096})",
    re.IGNORECASE,
)

_PLACEHOLDER = re.compile(
    r"^[$%<{\[(*~/.#@:&\\-]+[a-z_]*\W*$|^@?[$%<{\[(]|^(?:\.{0,2}|~)/[\w./-]*$|[$#]\{|\{\{|\$\(|://|\.\.\.|…|\*\*\*|xxx"
    r"|^(?:my|your|the|a|new|old|some|db|test|user|top|super)?[_-]?(?:pass(?:word|wd|phrase)?|pwd?|secret)$"
    r"|example|change[_-]?(?:me|it|this)|^your|redacted|placeholder|masked|filtered|dummy",
    re.IGNORECASE,
)
# Unquoted source code: a call, an index, a generic type, an attribute path or an operator.
_EXPRESSION = re.compile(r"[!&*@:-]{0,2}[A-Za-z_]\w*(?:(?:\??\.|->|::)[A-Za-z_]\w*)*(?:(?P<arguments>[(\[<].*)|[?!]?)")
_HEXADECIMAL = re.compile(r"[0-9a-fA-F]{12,}")
_SNAKE_CASE = re.compile(r"(?:[a-z]+|[A-Z]+)\d{0,3}(?:[_-](?:(?:[a-z]+|[A-Z]+)\d{0,3}|\d{1,4}[a-z]?))+")
_MIN_PASSWORD_LENGTH = 6
_MIN_TOKEN_LENGTH = 12


@cache
def load_scanner() -> Scanner:
    """Compile Kingfisher's rules, which takes seconds unless they are in its cache directory. Releases the GIL."""
    return Scanner(Rules(), base64=False)


def find_credential_spans(text: str) -> Iterator[Span]:
    """Yield the span of each credential in `text`, in linear time. Spans may overlap. `text` has no lone surrogate."""
    # In JSON and in test output, a literal `\n` delimits a credential. The replacement has the same length.
    text = _ESCAPED_WHITESPACE.sub(" \n", text)
    for variant in {text, _PUNCTUATION.sub(" ", text)}:
        yield from _find_provider_spans(variant)
    yield from _find_assignment_spans(text)
    for pattern in (_URL_PASSWORD, _COMMAND_PASSWORD):
        for match in pattern.finditer(text):
            value = match["value"]
            if value != match["user"] and _is_password(value, should_allow_words=True):
                yield match.span("value")
    for match in _PREFIXED_TOKEN.finditer(text):
        if _is_token(value := match["value"].rstrip(".")):
            yield match.start("value"), match.start("value") + len(value)


def _find_provider_spans(text: str) -> Iterator[Span]:
    """Yield the span of each token or private key that Kingfisher finds in `text`, except placeholders."""
    for offset in range(0, len(text), _WINDOW_STEP_LENGTH):
        # One byte for each character, so that the scanner's offsets are indexes in `text`.
        window = text[offset : offset + _WINDOW_STEP_LENGTH + _WINDOW_OVERLAP_LENGTH].encode("ascii", errors="replace")
        for finding in load_scanner().scan(window):
            if not finding.visible or finding.rule_id.startswith(_SUPERSEDED_RULE_IDS):
                continue
            if finding.rule_id == _PRIVATE_KEY_RULE_ID:
                is_credential = bool(_KEY_MATERIAL.search(finding.secret))
            else:
                is_credential = not _is_placeholder(finding.secret)
            if is_credential:
                yield offset + finding.location["start_offset"], offset + finding.location["end_offset"]


def _find_assignment_spans(text: str) -> Iterator[Span]:
    """Yield the span of each literal value that follows a keyword such as `password`, `token` or `api_key`."""
    for match in _ASSIGNMENT.finditer(text):
        group = next(name for name in ("quoted", "bare", "delimited") if match[name])
        value, operator = match[group], match["operator"]
        if group != "quoted":
            value = re.split(r"[&;,][\w ]+=|</", value, maxsplit=1)[0].rstrip(".,;:)]}")
            if _is_expression(value):
                continue
        password_keyword = match["password"] or ""
        is_abbreviated = 0 < len(password_keyword) < len("passwd")
        is_password_option = bool(password_keyword) and text.endswith("--", 0, match.start())
        if operator == " " and not is_password_option:
            # After a space, "pass" is a verb and a hexadecimal value is a commit or a fingerprint.
            is_credential = not is_abbreviated and not _HEXADECIMAL.fullmatch(value) and _is_token(value)
        elif password_keyword:
            # A word is a password in `password = "word"` and `DB_PASSWORD=word`, but not in `password: required`.
            is_literal = "=" in operator if group == "quoted" else operator == "=" and password_keyword.isupper()
            is_credential = _is_password(value, should_allow_words=is_literal and not is_abbreviated)
        else:
            is_credential = _is_token(value)
        if is_credential:
            yield match.start(group), match.start(group) + len(value)


def _is_expression(value: str) -> bool:
    """Return whether the unquoted `value` is source code that refers to a credential, rather than a literal."""
    match = _EXPRESSION.fullmatch(value)
    if match is None:
        return False
    return bool(match["arguments"]) or (bool(re.search(r"[._]|->|::", value)) and not _is_random(value))


def _is_placeholder(value: str) -> bool:
    return bool(_PLACEHOLDER.search(value))


def _is_random(value: str) -> bool:
    """Return whether `value` alternates between digits, lower case and upper case more often than a name does."""
    if _HEXADECIMAL.fullmatch(value):
        return not value.isdecimal() and len(set(value)) > 4
    if _SNAKE_CASE.fullmatch(value) or is_dictionary_identifier(value):
        return False
    runs = re.findall(r"[A-Z]?[a-z]{2,}|[a-z]|[A-Z]+|\d+", value)
    return len(runs) >= 4 and sum(map(len, runs)) < 3.5 * len(runs)


def _is_password(value: str, *, should_allow_words: bool) -> bool:
    """Return whether `value` is a literal password. Unless `should_allow_words`, it needs a digit or randomness."""
    if len(value) < _MIN_PASSWORD_LENGTH or (_is_placeholder(value) and not _is_random(value)):
        return False
    if re.fullmatch(r"[A-Za-z_.-]+", value) and re.search("pass|pwd|secret", value, re.IGNORECASE):
        return False
    return should_allow_words or bool(re.search(r"\d", value)) or _is_random(value)


def _is_token(value: str) -> bool:
    return len(value) >= _MIN_TOKEN_LENGTH and not _is_placeholder(value) and _is_random(value)

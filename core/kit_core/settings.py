"""The operator's settings, from the environment. Each process loads only the groups that it uses."""

import json
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

from pydantic import Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from kit_core.domain.usage import BudgetCeilings
from kit_core.errors import KitError
from kit_core.text.secrets import is_dictionary_identifier


class Settings(BaseSettings):
    """A group of settings. The field `a_b` is the variable `KIT_A_B`."""

    model_config = SettingsConfigDict(env_prefix="KIT_", env_ignore_empty=True, frozen=True, populate_by_name=True)


def load_settings[Group: Settings](group: type[Group]) -> Group:
    """Read a group from the environment, or fail with one line that names each bad variable and no value."""
    try:
        return group()
    except SettingsError as error:
        raise KitError(str(error)) from None
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            message = problem["msg"].removeprefix("Value error, ")
            if problem["loc"]:
                field = str(problem["loc"][0])
                name = field if field.isupper() else f"KIT_{field.upper()}"
                message = f"{name} is not set" if problem["type"] == "missing" else f"{name}: {message}"
            problems.append(message)
        raise KitError("; ".join(problems)) from None


class DatabaseSettings(Settings):
    database_url: SecretStr = Field(description="Postgres, as a postgresql:// URL.")


class GitLabSettings(Settings):
    gitlab_url: str = Field(pattern=r"^https?://", description="GitLab's address, with its sub-path if it has one.")
    gitlab_token: SecretStr = Field(description="An access token with the api scope.")
    ca_bundle: Path | None = Field(None, description="A PEM file of the authorities that sign GitLab's certificate.")


class BudgetSettings(Settings, BudgetCeilings):
    """The operator's ceilings. Tokens are input and output together, cached ones included."""


class PathSettings(Settings):
    data_dir: Path = Field(
        default_factory=lambda: Path.home() / ".local/share/kit-agency",
        description="Where repositories, checkouts and the embedded Postgres are kept.",
    )


_SECRET_NAME = re.compile(
    r"(?:^|_)(?:(?:API)?KEY|API_KEYS|TOKEN|SECRET|(?:PG)?PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS)(?:_|$)|_(?:PASS|PWD)$"
)
# Variables that describe a secret without holding one. A Vault `SECRET_ID` is a secret.
_METADATA_NAME = re.compile(
    r"_(?:FILE|PATH|DIR|NAME|USER|USERNAME|HOST|PORT|ADDR|ENDPOINT|REGION|ARN|TYPE|ALGORITHM|BACKEND|PROVIDER|HEADER"
    r"|PREFIX|ISSUER|AUDIENCE|TTL|LIMIT|LENGTH|SECONDS|FINGERPRINT)$"
    r"|(?:KEY|TOKEN|CLIENT)_ID$|(?:PUBLIC|PUBLISHABLE)_KEY$|^GIT_CONFIG_KEY_\d+$|_PORT_\d+_(?:TCP|UDP)$"
)
_FINGERPRINTS = re.compile(r"[0-9A-F]{16,40}(?:\s+[0-9A-F]{16,40})*")
# A regular expression, because `urlsplit` raises on a malformed URL, whose password is still a secret.
_URL_USERINFO = re.compile(r"(?:^|://)(?P<user>[^\s:/]*):(?!//|\d+/)(?P<password>[^\s/]+|\S+?)@[^\s@/:,]*")
_PASSWORD_PARAMETER = re.compile(r"(?:^|[?&; ])password=([^\s&;]+)", re.IGNORECASE)
_MIN_SECRET_LENGTH = 8
# These protect nothing, and hiding them would garble code and refuse commits that merely name the database.
_DEFAULTS = {"postgres", "postgresql", "password", "changeme", "change-me", "not-needed", "placeholder"}


def _list_url_secrets(value: str) -> Iterator[str]:
    """Yield the passwords in a URL or connection string. A short one is yielded with its user and host."""
    for match in _URL_USERINFO.finditer(value):
        password = match["password"]
        if len(password) >= _MIN_SECRET_LENGTH:
            yield from (password, unquote(password))
        elif password not in (match["user"], *_DEFAULTS):
            yield match[0].removeprefix("://")
    for password in _PASSWORD_PARAMETER.findall(value):
        yield from (password, unquote(password))


def _list_value_secrets(name: str, value: str) -> Iterator[str]:
    """Yield `value` and, if it is a JSON object or a comma-separated list, the secrets that it contains."""
    yield value
    try:
        document = json.loads(value)
    except ValueError:
        document = None
    if isinstance(document, dict):
        for key, member in document.items():
            yield from _list_variable_secrets(key.upper(), member if isinstance(member, str) else json.dumps(member))
    elif "," in value:
        # The webhook settings are lists by definition. In another value, a word after a comma is not a secret.
        parts = (part.strip() for part in value.split(","))
        yield from (part for part in parts if name.startswith("KIT_WEBHOOK_") or not is_dictionary_identifier(part))


def _list_variable_secrets(name: str, value: str) -> Iterator[str]:
    """Yield the secrets in the environment variable `name`, which is in upper case."""
    if "://" in value or name.endswith(("_URL", "_PROXY", "_DSN")):
        yield from _list_url_secrets(value)
    is_public = (
        _METADATA_NAME.search(name)
        or (name.endswith("GPG_KEY") and _FINGERPRINTS.fullmatch(value))
        or (name.endswith(("_URL", "_URI")) and all(map(is_dictionary_identifier, re.findall(r"\w{16,}", value))))
        or (os.path.isabs(value) and os.path.exists(value))
    )
    if _SECRET_NAME.search(name) and not is_public:
        yield from _list_value_secrets(name, value)


def get_known_secrets() -> frozenset[str]:
    """The values in this process's environment that must never reach a note, a commit, a transcript or a log."""
    return _extract_secrets(tuple(os.environ.items()))


@lru_cache(maxsize=1)
def _extract_secrets(environment: tuple[tuple[str, str], ...]) -> frozenset[str]:
    values = (secret for name, value in environment for secret in _list_variable_secrets(name.upper(), value.strip()))
    return frozenset(value for value in values if len(value) >= _MIN_SECRET_LENGTH) - _DEFAULTS

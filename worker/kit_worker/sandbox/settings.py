"""The operator's settings for all sandboxes. A project's `SandboxSpec` can lower a limit, but never raise it."""

import base64
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    model_validator,
)
from pydantic_settings import NoDecode, SettingsConfigDict

from kit_core.policy.egress import DEFAULT_REGISTRY_HOSTS, EgressPolicy, HostPattern
from kit_core.settings import Settings
from kit_worker.sandbox.interface import SandboxSpec


def _build_splitter(separator_regex: str) -> BeforeValidator:
    """Return a validator that splits a string at `separator_regex` and drops blank entries."""

    def split_value(value: object) -> object:
        if not isinstance(value, str):
            return value
        return [entry.strip() for entry in re.split(separator_regex, value) if entry.strip()]

    return BeforeValidator(split_value)


def _build_entry_validator(parse_entry: Callable[[str], object]) -> AfterValidator:
    """Return a validator that rejects a list if `parse_entry` raises ValueError for any of its entries."""

    def validate_entries(entries: tuple[str, ...]) -> tuple[str, ...]:
        for entry in entries:
            parse_entry(entry)
        return entries

    return AfterValidator(validate_entries)


# Not a `type` statement: pydantic-settings must find `NoDecode` in the field's own metadata.
SeparatedStrings = Annotated[tuple[str, ...], NoDecode, _build_splitter(r"[,\s]")]
_MIN_SECRET_LENGTH = 8  # Redacting a shorter value would corrupt unrelated text.


class PackageRegistry(BaseModel):
    """A private package registry, its credentials, and the projects that may use it."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    url: str = Field(pattern=r"^https?://[^\s/@?#]+(/[^\s?#]*)?$")
    projects: SeparatedStrings  # glob patterns of project paths; required, so that access is always explicit
    paths: SeparatedStrings = ()  # more path prefixes on the same host, in which * matches one segment
    username: str = ""
    password: SecretStr | None = None
    token: SecretStr | None = None
    header: str | None = Field(None, pattern=r"^[\w-]+$")  # sends `token` in this header, not as a Bearer token
    ca_bundle: Path | None = None

    @model_validator(mode="after")
    def _validate_single_auth_method(self) -> Self:
        if self.token and (self.username or self.password):
            raise ValueError("a registry takes a token, or a username and a password, but not both")
        return self

    def is_available_to(self, project: str | None) -> bool:
        """Whether the full path `project` matches one of `projects`, ignoring case."""
        return any(fnmatchcase((project or "").lower(), pattern.lower()) for pattern in self.projects)

    def build_auth_headers(self) -> dict[str, str]:
        if self.token:
            token = self.token.get_secret_value().strip()
            return {self.header: token} if self.header else {"authorization": f"Bearer {token}"}
        if self.password:
            credentials = f"{self.username}:{self.password.get_secret_value()}"
            return {"authorization": f"Basic {base64.b64encode(credentials.encode()).decode()}"}
        return {}

    def get_secrets(self) -> frozenset[str]:
        """Return the token or the password, and the encoded form that is sent in the header."""
        values = [value.split()[-1] for value in self.build_auth_headers().values() if value]
        values += [self.password.get_secret_value()] if self.password else []
        return frozenset(value for value in values if len(value) >= _MIN_SECRET_LENGTH)


class SandboxSettings(Settings):
    model_config = SettingsConfigDict(env_nested_delimiter="__")

    sandbox: Literal["bubblewrap", "container", "kubernetes"] = Field(
        "bubblewrap", description="What isolates the agents' commands."
    )
    sandbox_image: str = Field(
        "docker.io/library/python:3.15-trixie",
        description="The image of a container or pod, unless the project names its own.",
    )
    sandbox_memory_mb: PositiveInt = Field(4096, description="The most memory that one sandbox may use.")
    sandbox_disk_mb: PositiveInt = Field(
        51200, description="The most disk space that one bubblewrap or container sandbox may use. A pod has its volume."
    )
    sandbox_processes: PositiveInt = Field(2048, description="The most processes and threads in one sandbox.")
    sandbox_silence_seconds: PositiveFloat = Field(
        60, description="A sandbox ends itself when it has heard nothing from its worker for this long."
    )
    sandbox_mounts: Annotated[tuple[Path, ...], NoDecode, _build_splitter("[,:]")] = Field(
        (), description="Comma-separated host directories that bubblewrap mounts read-only. Each bin is on PATH."
    )
    sandbox_overlay: bool = Field(
        True, description="Let bubblewrap copy a prepared checkout as an overlay, where the host can. It is instant."
    )
    sandbox_engine: str | None = Field(None, description="The container program. By default podman, else docker.")
    sandbox_allow_hosts: Annotated[SeparatedStrings, _build_entry_validator(HostPattern.parse)] = Field(
        (), description="More hosts that a sandbox may reach, such as `example.com, *.example.org, nexus.corp:8081`."
    )
    sandbox_allow_public_registries: bool = Field(
        True, description="Let a sandbox reach the common public package registries."
    )
    sandbox_allow_networks: Annotated[SeparatedStrings, _build_entry_validator(ip_network)] = Field(
        (), description="Private networks that an allowed host may be in, such as `10.1.0.0/16`."
    )
    registries: dict[Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]*$")], PackageRegistry] = Field(
        {},
        description="Private package registries by name, as JSON or as KIT_REGISTRIES__<NAME>__URL and the like.",
    )

    def build_egress_policy(self) -> EgressPolicy:
        hosts = [
            *(DEFAULT_REGISTRY_HOSTS if self.sandbox_allow_public_registries else ()),
            *map(HostPattern.parse, self.sandbox_allow_hosts),
        ]
        return EgressPolicy(hosts, [ip_network(network) for network in self.sandbox_allow_networks])

    def get_secrets(self) -> frozenset[str]:
        """Return the credentials of all `registries`, for redaction."""
        return frozenset().union(*(registry.get_secrets() for registry in self.registries.values()))

    def get_disk_limit_mb(self) -> int | None:
        """Return the disk limit of one sandbox, or None for a pod, which the size of its volume limits."""
        return None if self.sandbox == "kubernetes" else self.sandbox_disk_mb

    def get_memory_limit_mb(self, spec: SandboxSpec) -> int:
        """Return the memory limit that `spec` requests, capped at `sandbox_memory_mb`."""
        return min(spec.memory_mb or self.sandbox_memory_mb, self.sandbox_memory_mb)

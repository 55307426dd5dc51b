"""The acceptor's settings. They require a secret or a signing token, so webhooks are always authenticated."""

import base64
from typing import Self

from pydantic import Field, PositiveInt, SecretStr, field_validator, model_validator

from kit_core.settings import Settings

_MIN_ROTATED_SECRET_LENGTH = 8


def split_secrets(value: SecretStr | None) -> list[str]:
    """Return the comma-separated secrets in `value`. A setting has several during a rotation."""
    parts = value.get_secret_value().split(",") if value else []
    return [part.strip() for part in parts if part.strip()]


class AcceptorSettings(Settings):
    webhook_secret: SecretStr | None = Field(
        None, description="The hook's secret token. To rotate it, give the new and the old, separated by a comma."
    )
    webhook_signing_token: SecretStr | None = Field(
        None,
        description="The hook's `whsec_` signing token (GitLab 19.0 and later), or several separated by commas. "
        "When it is set, every delivery must be signed.",
    )
    webhook_max_bytes: PositiveInt = Field(25 * 2**20, description="The largest webhook. GitLab sends none larger.")

    @field_validator("webhook_secret")
    @classmethod
    def _validate_webhook_secret(cls, value: SecretStr | None) -> SecretStr | None:
        # A generated password that contains a comma would be only as strong as its shortest part.
        if len(parts := split_secrets(value)) > 1 and min(map(len, parts)) < _MIN_ROTATED_SECRET_LENGTH:
            message = f"a comma separates secrets, and each needs {_MIN_ROTATED_SECRET_LENGTH} characters or more"
            raise ValueError(message)
        return value

    @field_validator("webhook_signing_token")
    @classmethod
    def _validate_signing_token(cls, value: SecretStr | None) -> SecretStr | None:
        for token in split_secrets(value):
            try:
                key = base64.b64decode(token.removeprefix("whsec_"), validate=True)
            except ValueError:
                key = b""
            if not key:
                raise ValueError("a signing token is whsec_ followed by base64")
        return value

    @model_validator(mode="after")
    def _require_authentication(self) -> Self:
        if not split_secrets(self.webhook_secret) and not split_secrets(self.webhook_signing_token):
            raise ValueError("Neither KIT_WEBHOOK_SECRET nor KIT_WEBHOOK_SIGNING_TOKEN is set")
        return self

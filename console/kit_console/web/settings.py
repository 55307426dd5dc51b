"""The console's settings. An OAuth client id requires the other settings for sign-in."""

from pathlib import Path
from typing import Self

from pydantic import Field, SecretStr, model_validator

from kit_core.settings import Settings

_MIN_SECRET_LENGTH = 16


class ConsoleSettings(Settings):
    console_url: str | None = Field(
        None, pattern=r"^https?://[^\s/?#]+[^\s?#]*$", description="The address at which users open the console."
    )
    oauth_client_id: str | None = Field(
        None, description="The id of a GitLab OAuth application. Without one, the console listens on loopback alone."
    )
    oauth_client_secret: SecretStr | None = Field(None, description="That application's secret.")
    session_secret: SecretStr | None = Field(
        None, description="Encrypts the console's cookies. Without it, a restart makes everyone sign in again."
    )
    gitlab_url: str | None = Field(None, pattern=r"^https?://", description="GitLab's address, for signing in.")
    ca_bundle: Path | None = Field(None, description="A PEM file of the authorities that sign GitLab's certificate.")

    @model_validator(mode="after")
    def _validate_sign_in_settings(self) -> Self:
        required_names = ("oauth_client_secret", "console_url", "gitlab_url") if self.oauth_client_id else ()
        if missing_variables := [f"KIT_{name.upper()}" for name in required_names if not getattr(self, name)]:
            raise ValueError(f"KIT_OAUTH_CLIENT_ID also needs {' and '.join(missing_variables)}")
        if self.session_secret and len(self.session_secret) < _MIN_SECRET_LENGTH:
            raise ValueError(f"KIT_SESSION_SECRET must have at least {_MIN_SECRET_LENGTH} characters")
        return self

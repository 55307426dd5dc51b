"""The operator's settings for models."""

from typing import Literal

from pydantic import AliasChoices, Field

from kit_core.domain.values import ModelName
from kit_core.settings import Settings


class AgentSettings(Settings):
    model: ModelName | None = Field(
        None,
        validation_alias=AliasChoices("KIT_MODEL", "FLUE_MODEL"),
        description="The model, as provider/model, where a project names none. FLUE_MODEL is read too.",
    )
    model_timeout_seconds: float = Field(
        900, gt=0, description="How long one model request may take, to its last token, before a retry."
    )
    compact_tokens: int = Field(
        150_000, ge=1000, description="The size at which a session is summarised, unless the model's window is smaller."
    )
    prompt_cache: Literal["5m", "1h"] = Field(
        "1h", description="How long a provider is asked to cache a session. An hour outlasts most review rounds."
    )

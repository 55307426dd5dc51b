"""Selects the model, the effort and the target of an agent stage from the layers of configuration."""

from kit_core.domain.config import AgentChoice, Config
from kit_core.domain.flow import Stage

DEFAULT_MODEL = "anthropic/claude-sonnet-4-6"

# Maps Flue's provider names to those of Pydantic AI, where they differ.
_PROVIDER_ALIASES = frozendict(
    {
        "amazon-bedrock": "bedrock",
        "google-vertex": "google-cloud",
        "azure-openai-responses": "azure-responses",
        "vercel-ai-gateway": "vercel",
    }
)


def choose_agent(
    config: Config, role: str, *, default: str | None, stage: Stage | None = None, item: AgentChoice | None = None
) -> AgentChoice:
    """Return the model, effort and target for `role`. The three are resolved independently.

    In increasing precedence, the layers are: `DEFAULT_MODEL`, the operator's `default` model, `config.model`,
    `config.agents[role]`, `stage`, and the work item's choice `item`.
    """
    values = {"model": config.model or default or DEFAULT_MODEL, "target": "builtin"}
    for layer in (config.agents.get(role), stage, item):
        if layer is not None:
            values |= layer.model_dump(include={"model", "effort", "target"}, exclude_none=True)
    return AgentChoice.model_validate(values)


def split_model_name(model: str) -> tuple[str, str]:
    """Split `provider/name` at the first slash, and resolve an alias of the provider. The name may contain slashes."""
    provider, _, name = model.partition("/")
    return _PROVIDER_ALIASES.get(provider, provider), name

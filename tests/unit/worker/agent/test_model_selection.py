"""Selection of an agent's model, and resolution of a model name to a client."""

import pytest

from kit_core.domain.config import AgentChoice, Config
from kit_core.domain.flow import Stage
from kit_core.policy.model_selection import DEFAULT_MODEL, choose_agent
from kit_core.settings import load_settings
from kit_worker.agent.providers import load_model
from kit_worker.agent.settings import AgentSettings

CONFIG = Config(model="p/project", agents={"developer": {"model": "p/role", "effort": "low", "target": "codex"}})
STAGE = Stage(name="build", action="agent", model="p/stage", effort="high")


def test_default_choice_is_the_default_model_on_the_builtin_target():
    assert choose_agent(Config(), "developer", default=None) == AgentChoice(model=DEFAULT_MODEL, target="builtin")


@pytest.mark.parametrize(
    ("config", "role", "stage", "expected_model"),
    [
        (Config(), "developer", None, "p/operator"),
        (CONFIG, "reviewer", None, "p/project"),
        (CONFIG, "developer", None, "p/role"),
        (CONFIG, "developer", STAGE, "p/stage"),
    ],
)
def test_most_specific_layer_selects_the_model(config, role, stage, expected_model):
    assert choose_agent(config, role, default="p/operator", stage=stage).model == expected_model


def test_model_effort_and_target_are_resolved_independently():
    choice = choose_agent(CONFIG, "developer", default=None, stage=STAGE, item=AgentChoice(model="p/item"))
    assert choice == AgentChoice(model="p/item", effort="high", target="codex")


@pytest.mark.parametrize("variable", ["FLUE_MODEL", "KIT_MODEL"])
def test_default_model_is_read_from_either_variable(monkeypatch, variable):
    monkeypatch.setenv(variable, "openai/large")
    assert load_settings(AgentSettings).model == "openai/large"


@pytest.mark.parametrize(
    ("name", "variable", "expected_provider", "expected_model_name"),
    [
        ("vercel-ai-gateway/meta/llama-4", "VERCEL_AI_GATEWAY_API_KEY", "vercel", "meta/llama-4"),
        ("openrouter/qwen/qwen3-coder:free", "OPENROUTER_API_KEY", "openrouter", "qwen/qwen3-coder:free"),
    ],
)
async def test_load_model_resolves_aliases_and_slashes_and_caches_the_client(
    monkeypatch, name, variable, expected_provider, expected_model_name
):
    monkeypatch.setenv(variable, "a-key")
    model = await load_model(name)
    assert model.system == expected_provider
    assert model.model_name == expected_model_name
    assert await load_model(name) is model

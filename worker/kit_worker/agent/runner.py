"""Runs one turn on its target, with the session handling, the reminder and the time limit that all targets share.

Pydantic AI takes seconds to import, so it is loaded only by `preload_model_libraries` or by the first turn.
"""

import asyncio
import gc
from functools import cache
from importlib import import_module
from typing import Protocol

from kit_core.policy.model_selection import DEFAULT_MODEL, split_model_name
from kit_core.settings import load_settings
from kit_worker.agent.interface import AgentInvocation
from kit_worker.agent.settings import AgentSettings
lazy from kit_worker.agent.builtin.loop import BuiltinAgent
lazy from kit_worker.agent.programs.runner import ProgramAgent
lazy from kit_worker.agent.providers import load_model


class Agent(Protocol):
    """The implementation of a target, for the duration of one turn."""

    async def restore_session(self, data: bytes) -> bool:
        """Load the saved session `data`. Return False if it cannot be parsed."""

    async def run_prompt(self, prompt: str) -> str:
        """Send `prompt`, run the agent until it stops, and return its last text."""


def preload_model_libraries(model: str | None = None) -> None:
    """Import the modules that the first turn on `model` needs. This blocks, so call it at startup or in a thread."""
    import_module("kit_worker.agent.builtin.loop")
    import_module("genai_prices.data")
    provider, _ = split_model_name(model or load_settings(AgentSettings).model or DEFAULT_MODEL)
    if provider == "anthropic":
        import_module("pydantic_ai.models.anthropic")
        import_module("anthropic.resources.beta")
    elif provider.startswith("openai"):
        import_module("pydantic_ai.models.openai")
        import_module("openai.resources")
    _configure_garbage_collector()


@cache
def _configure_garbage_collector() -> None:
    """Tune the garbage collector for running jobs. `cache` makes this run once per process."""
    gc.freeze()  # otherwise every full collection traverses the imported libraries while all jobs wait
    gc.set_threshold(700)  # lower than at the startup of `kit`, since a few objects of a job can hold megabytes


async def invoke_agent(invocation: AgentInvocation) -> str:
    """Run the turn `invocation` within the job's remaining time, and return the agent's last text, redacted.

    Raises AgentError, BudgetExceededError or TransientError.
    """
    try:
        async with asyncio.timeout(invocation.usage_limiter.get_remaining_seconds()) as deadline:
            agent = await _create_agent(invocation)
            return invocation.redact_secrets(await _run_turn(invocation, agent))
    except TimeoutError:
        if not deadline.expired():
            raise
        raise invocation.usage_limiter.build_time_budget_error() from None


async def _create_agent(invocation: AgentInvocation) -> Agent:
    settings = load_settings(AgentSettings)
    model = await load_model(invocation.model)
    if invocation.target == "builtin" and invocation.custom_target is None:
        return BuiltinAgent(invocation, model, settings)
    # Few installations need this module, so it is not preloaded. Importing it would block the event loop for a second.
    await asyncio.to_thread(import_module, "kit_worker.agent.programs.runner")
    return ProgramAgent(invocation, model, settings)


async def _run_turn(invocation: AgentInvocation, agent: Agent) -> str:
    """Send the prompt that fits the state of the saved session, then the reminder if one is due."""
    session = await invocation.transcript_writer.load_session(invocation.session_key)
    if not (session and session.target == invocation.target and await agent.restore_session(session.data)):
        prompt = invocation.initial_prompt
    elif session.invocation_key == invocation.key:  # an earlier attempt at this turn was interrupted
        if invocation.is_finished():
            return ""
        prompt = invocation.resume_prompt
    else:
        prompt = invocation.update_prompt
    last_text = await agent.run_prompt(prompt if prompt.strip() else "Go on.")
    if not invocation.is_finished() and (reminder := invocation.get_reminder()):
        last_text = await agent.run_prompt(reminder) or last_text
    return last_text

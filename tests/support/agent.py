"""Fixtures that run an agent's turns against the scripted model, in a real sandbox."""

from dataclasses import replace

import pytest
from pydantic import BaseModel

from kit_core.clock import get_current_time
from kit_core.domain.config import Budget
from kit_core.settings import BudgetSettings
from kit_simulator.model import (
    ScriptedModel,
    call_tool,
    combine_replies,
    fail_generation,
    reply_with_error,
    reply_with_text,
    select_next_reply,
    send_body,
    truncate_response,
)
from kit_worker.agent import providers
from kit_worker.agent.interface import AgentInvocation, AgentTool
from kit_worker.agent.runner import invoke_agent
from kit_worker.agent.transcript import InMemoryTranscriptWriter
from kit_worker.agent.usage_limits import InMemoryUsageLimiter
from kit_worker.sandbox.backends.factory import create_sandbox_backend
from kit_worker.sandbox.interface import SandboxSpec
from kit_worker.sandbox.lifecycle import start_sandbox
from kit_worker.sandbox.settings import SandboxSettings

CLAUDE_MODEL = "anthropic/claude-sonnet-4-6"
PROTOCOL_MODELS = [CLAUDE_MODEL, "openai/gpt-6.1-sol", "openai-chat/local-model"]
_PARTIAL_REPLY = combine_replies(reply_with_text("Let me look at"), call_tool("mr_set_status", status="approved"))
FAILED_REPLIES = {
    "truncated": truncate_response(_PARTIAL_REPLY),
    "failed generation": fail_generation(_PARTIAL_REPLY),
    "empty body": send_body("text/event-stream", ""),
    "HTML page": send_body("text/html", "<html>Down for maintenance</html>"),
    "JSON error": send_body("application/json", '{"error": {"message": "Upstream failed"}}'),
    "status 424": reply_with_error(424),
    "status 499": reply_with_error(499),
}
ALL_PROTOCOLS = pytest.mark.parametrize("model_name", PROTOCOL_MODELS)


class VerdictArguments(BaseModel):
    """Give the verdict."""

    status: str
    summary: str = ""


class AgentHarness:
    """Runs turns with an in-memory transcript and usage limiter, and with one tool, `mr_set_status`."""

    def __init__(self, fake_model, sandbox):
        self.model = fake_model
        self.sandbox = sandbox
        self.transcript = InMemoryTranscriptWriter()
        self.usage_limiter = InMemoryUsageLimiter(BudgetSettings(), Budget(), get_current_time)
        self.verdicts = []  # the statuses that the agent gave in the latest turn
        self.pending_inputs = []  # returned by `fetch_new_input`, one per call
        self.turn_defaults = {}  # AgentInvocation fields that apply to every turn

    def set_replies(self, *replies):
        """Select one of `replies` by the conversation's progress, so that every turn starts with the first."""
        self.model.script = lambda conversation: select_next_reply(conversation, *replies)

    def enqueue_replies(self, *replies):
        """Answer the next requests with `replies`, one per request."""
        remaining_replies = iter(replies)
        self.model.script = lambda _: next(remaining_replies)

    def set_job_budget(self, **limits):
        """Replace the usage limiter with one for the project's `budget.job` of `limits`."""
        self.usage_limiter = InMemoryUsageLimiter(BudgetSettings(), Budget(job=limits), get_current_time)

    def set_request_limit(self, request_count):
        """Replace the usage limiter with one that allows `request_count` model requests."""
        settings = BudgetSettings(budget_job_requests=request_count)
        self.usage_limiter = InMemoryUsageLimiter(settings, Budget(), get_current_time)

    @property
    def last_conversation(self):
        return self.model.requests[-1].conversation

    def list_transcript_texts(self, kind):
        return [entry.text for entry in self.transcript.entries if entry.kind == kind]

    def count_billed_tokens(self):
        """Return the input and output tokens of all requests, as the scripted model counted them."""
        return sum(request.usage.input + request.usage.output for request in self.model.requests)

    def build_invocation(self, key="1", **overrides):
        """Return an AgentInvocation whose fields are replaced by `turn_defaults` and then by `overrides`."""

        async def record_verdict(arguments):
            self.verdicts.append(arguments.status)
            return "Recorded."

        async def wait_until_ready():
            pass

        async def fetch_new_input():
            return self.pending_inputs.pop(0) if self.pending_inputs else None

        invocation = AgentInvocation(
            key=key,
            step_key="build",
            session_key="developer",
            role="developer",
            model=CLAUDE_MODEL,
            effort=None,
            target="builtin",
            custom_target=None,
            system_prompt="# Role: developer\nWrite good code.",
            initial_prompt="The whole task.",
            update_prompt="What changed.",
            resume_prompt="You were interrupted.",
            tools=[AgentTool.from_model("mr_set_status", VerdictArguments, record_verdict)],
            sandbox=self.sandbox,
            transcript_writer=self.transcript,
            usage_limiter=self.usage_limiter,
            wait_until_ready=wait_until_ready,
            is_finished=lambda: bool(self.verdicts),
            get_reminder=lambda: None,
            fetch_new_input=fetch_new_input,
        )
        return replace(invocation, **(self.turn_defaults | overrides))

    async def run_turn(self, key="1", **overrides):
        """Run the turn `key` and return the agent's last text. Repeating a `key` resumes that turn."""
        self.verdicts = []
        return await invoke_agent(self.build_invocation(key, **overrides))


def start_sandbox_in_directory(directory, **setting_values):
    settings = SandboxSettings(**setting_values)
    return start_sandbox(create_sandbox_backend(settings, directory), "lane", SandboxSpec(), settings)


@pytest.fixture(scope="session")
def model_server():
    with ScriptedModel(lambda _: reply_with_text("Done.")) as model:
        yield model


@pytest.fixture
def fake_model(model_server, monkeypatch):
    """The scripted model, reset for this test, with the environment pointing every provider at it."""
    model_server.script = lambda _: reply_with_text("Done.")
    model_server.context_window = 1_000_000
    model_server.requests.clear()
    model_server.rejections.clear()
    for name, value in model_server.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(providers, "MODEL_RETRY_DELAYS_SECONDS", (0.01, 0.01))
    return model_server


@pytest.fixture
async def agent_harness(fake_model, tmp_path):
    async with start_sandbox_in_directory(tmp_path) as sandbox:
        yield AgentHarness(fake_model, sandbox)

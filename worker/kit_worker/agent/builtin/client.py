"""Sends the built-in agent's model requests, validates the responses and records their usage."""

from collections.abc import Sequence
from typing import cast

from pydantic_ai.direct import model_request_stream
from pydantic_ai.exceptions import AgentRunError, ModelRequestTimeout, UserError
from pydantic_ai.messages import InstructionPart, ModelResponse, TextPart
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from kit_core.policy.model_selection import split_model_name
from kit_worker.agent import providers
from kit_worker.agent.builtin.history import MessageHistory
from kit_worker.agent.finish_reasons import CONTINUATION_PROMPTS, EMPTY_RESPONSE_MESSAGE, check_model_response
from kit_worker.agent.interface import AgentInvocation, AgentTool, ModelUsage
from kit_worker.agent.settings import AgentSettings

# These providers select a prompt cache by the prefix of a request, unless it has a cache key. All our requests have the
# same prefix, and would overload one cache.
_CACHE_KEY_PROVIDERS = ("openai", "openai-responses", "azure-responses")


class ModelClient:
    def __init__(self, invocation: AgentInvocation, model: Model, settings: AgentSettings) -> None:
        self._invocation = invocation
        self._model = model
        self._settings = settings

    async def request_response(
        self, history: MessageHistory, system_prompt: str, tools: Sequence[AgentTool]
    ) -> ModelResponse:
        """Return the model's response to `history`, retrying a failed, truncated or empty response.

        Raises ContextOverflowError, AgentError, BudgetExceededError or TransientError.
        """
        parameters = ModelRequestParameters(
            instruction_parts=[InstructionPart(self._invocation.redact_secrets(system_prompt))],
            function_tools=[
                ToolDefinition(
                    name=tool.name, description=tool.description, parameters_json_schema={**tool.schema}, strict=False
                )
                for tool in tools
            ],
        )
        model_settings = self._build_model_settings(history, has_tools=bool(tools))
        return await providers.send_metered_request(
            self._invocation, lambda: self._send_and_validate(history, model_settings, parameters)
        )

    def _build_model_settings(self, history: MessageHistory, *, has_tools: bool) -> ModelSettings:
        # `timeout` limits each read, which a keep-alive resets. `request_timeout` limits the whole request.
        timeout_seconds = self._settings.model_timeout_seconds
        model_settings = ModelSettings(timeout=timeout_seconds, request_timeout=timeout_seconds, max_retries=0)
        # Only a request for a summary has no tools. It is never sent again, so a paid cache write would be wasted.
        if has_tools:
            model_settings["cache"] = self._settings.prompt_cache
            if split_model_name(self._invocation.model)[0] in _CACHE_KEY_PROVIDERS:
                cast(dict[str, object], model_settings)["openai_prompt_cache_key"] = history.compute_cache_key()
            if self._invocation.effort:
                model_settings["thinking"] = self._invocation.effort
        return model_settings

    async def _send_and_validate(
        self, history: MessageHistory, model_settings: ModelSettings, parameters: ModelRequestParameters
    ) -> ModelResponse:
        invocation = self._invocation
        try:
            response = await self._stream_response(history, model_settings, parameters)
        except (AgentRunError, UserError) as error:
            raise await providers.translate_model_error(invocation, error) from None
        if response.finish_reason == "content_filter":
            raise providers.build_refusal_error(invocation)
        if message := check_model_response(self._model, response):
            raise await providers.classify_provider_failure(invocation, None, message)
        response.parts = [part for part in response.parts if not isinstance(part, TextPart) or part.content.strip()]
        if not (response.text or response.tool_calls or response.finish_reason == "length"):
            # An identical request may get an identical response, so the retry has an additional prompt.
            history.add_user_prompt(CONTINUATION_PROMPTS["empty"])
            raise await providers.classify_provider_failure(invocation, None, EMPTY_RESPONSE_MESSAGE)
        return response

    async def _stream_response(
        self, history: MessageHistory, model_settings: ModelSettings, parameters: ModelRequestParameters
    ) -> ModelResponse:
        """Send one request and record its usage, even if it fails after the provider accepted it."""
        invocation, model = self._invocation, self._model
        messages = model.prepare_messages(history.messages, parameters)
        stream, usage = None, None
        try:
            with providers.translate_unread_response(model):
                async with model_request_stream(
                    model, messages, model_settings=model_settings, model_request_parameters=parameters
                ) as stream:
                    async for _ in stream:
                        pass
            return stream.get()
        except ModelRequestTimeout:  # the provider may have processed the prompt
            usage = self._measure_usage(history, providers.build_empty_response(model))
            raise
        except Exception as error:
            usage = providers.ZERO_USAGE if providers.is_model_failure(error) else None
            raise
        finally:
            if stream is not None:
                usage = self._measure_usage(history, stream.get())
            if usage is not None:
                await invocation.usage_limiter.record_usage(invocation.role, invocation.model, usage)

    def _measure_usage(self, history: MessageHistory, response: ModelResponse) -> ModelUsage:
        output_parts = [response.text, response.thinking, *(call.args for call in response.tool_calls)]
        return providers.compute_response_usage(
            response,
            get_input_length=lambda: len(self._invocation.system_prompt) + len(history.to_json()),
            output_length=sum(len(str(part or "")) for part in output_parts),
            is_partial=response.finish_reason is None,
        )

"""The recorded steps of a job, from which a later attempt resumes. Every write is fenced."""

from collections.abc import Iterable
from typing import Any

from kit_core.domain.jobs import Job
from kit_core.store.key_value import Key
from kit_core.store.steps import START_STEP_NAME, StepRow, save_checkpoint, save_step
from kit_core.text.redaction import redact_json
from kit_worker.jobs.dependencies import WorkerDependencies


class StepKey[ValueT](Key[ValueT]):
    """The name of a step that records a fact, and the type of its value."""


class StepStore:
    """The steps of `job`. It is also the `StepLog` of the job's flow."""

    def __init__(self, dependencies: WorkerDependencies, job: Job, steps: dict[str, StepRow]) -> None:
        self._dependencies, self._job, self._steps = dependencies, job, steps

    def __contains__(self, key: str | StepKey[Any]) -> bool:
        return (key if isinstance(key, str) else key.name) in self._steps

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def has_started(self) -> bool:
        """Whether an attempt has recorded the input of the job's flow."""
        return START_STEP_NAME in self._steps

    def count_stages(self) -> int:
        return sum(step.kind == "stage" for step in self._steps.values())

    def count_with_prefix(self, prefix: str) -> int:
        return sum(key.startswith(prefix) for key in self._steps)

    def get_fact[ValueT](self, key: StepKey[ValueT]) -> ValueT | None:
        step = self._steps.get(key.name)
        return None if step is None or step.result is None else key.parse_value(step.result)

    async def record_fact[ValueT](self, key: StepKey[ValueT], value: ValueT) -> ValueT:
        """Record `value` under `key`, and return it."""
        await self.record_step(key.name, "done", key.serialize_value(value), kind="fact")
        return value

    async def record_flag(self, key: str) -> None:
        await self.record_step(key, "done", kind="fact")

    def get_step(self, key: str) -> tuple[str, Any] | None:
        """Return the state and the result of the step `key`."""
        step = self._steps.get(key)
        return (step.state, step.result) if step else None

    def list_step_keys(self) -> Iterable[str]:
        return list(self._steps)

    async def record_step(self, key: str, state: str, result: Any = None, *, kind: str = "stage") -> None:
        dependencies = self._dependencies
        async with dependencies.db.begin() as conn:
            await save_step(
                conn, self._job, key, kind, state, redact_json(result, dependencies.secrets), dependencies.clock()
            )
        self._steps[key] = StepRow(key, kind, state, result)

    async def save_checkpoint(self, bundle: bytes) -> None:
        async with self._dependencies.db.begin() as conn:
            await save_checkpoint(conn, self._job, bundle)

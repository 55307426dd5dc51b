"""Applies a job's writes to GitLab, so that a retry repeats none of them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from kit_core.domain.jobs import Job
from kit_core.domain.references import IssuableReference
from kit_core.gitlab.project import GitLabProject
from kit_core.text.markers import Marker, parse_marker
from kit_worker.jobs.steps import StepStore

type Action = Callable[[], Awaitable[object]]

ACKNOWLEDGEMENT_EMOJI = "eyes"


@dataclass(frozen=True, slots=True)
class EffectExecutor:
    job: Job
    steps: StepStore
    gitlab: GitLabProject
    own_account_ids: frozenset[int]

    async def apply_once(
        self, key: str, action: Action, *, has_happened: Callable[[], Awaitable[bool]] | None = None
    ) -> None:
        """Run `action` at most once for this job and `key`.

        The intent is recorded first, which also stops a worker that has lost the job. A retry that finds an intent
        with no result calls `has_happened` before it acts. Omit that if `action` is idempotent.
        """
        previous_state, _ = self.steps.get_step(key) or (None, None)
        if previous_state == "done":
            return
        await self.steps.record_step(key, "started", kind="effect")
        if not (previous_state and has_happened and await has_happened()):
            await action()
        await self.steps.record_step(key, "done", kind="effect")

    async def apply_change(self, name: str, action: Action) -> None:
        """Run `action` under a new key. The caller has just read GitLab's state, as it will again on a retry."""
        await self.apply_once(f"{name}.{len(self.steps)}", action)

    @asynccontextmanager
    async def record_effect(self, key: str) -> AsyncIterator[None]:
        """Record the block, which must be idempotent, as an effect. A worker that lost the job does not enter it."""
        await self.steps.record_step(key, "started", kind="effect")
        yield
        await self.steps.record_step(key, "done", kind="effect")

    async def create_note_once(
        self, key: str, issuable: IssuableReference, create_note: Callable[[Marker], Awaitable[object]], marker: Marker
    ) -> None:
        """Call `create_note` once, with `marker` and a field by which a retry recognizes the note."""
        note_key = f"{self.job.unique_key}.{key}"

        async def has_note() -> bool:
            return any(
                note.author
                and note.author.id in self.own_account_ids
                and parse_marker(note.body).get("key") == note_key
                for note in await self.gitlab.list_notes(issuable)
            )

        await self.apply_once(key, lambda: create_note({**marker, "key": note_key}), has_happened=has_note)

    async def post_note(
        self, key: str, issuable: IssuableReference, text: str, *, thread_id: str | None = None, **marker: str
    ) -> None:
        """Post `text` once. A thread that only this reply creates is resolved if it would prevent the merge."""
        gitlab, creates_thread_key = self.gitlab, f"creates-thread.{key}"
        is_new_reply = issuable.is_merge_request and key not in self.steps
        if thread_id and is_new_reply and await gitlab.is_individual_note(issuable, thread_id):
            await self.steps.record_flag(creates_thread_key)
        await self.create_note_once(
            key, issuable, partial(gitlab.add_note, issuable, text, discussion_id=thread_id), marker
        )
        if (
            thread_id
            and creates_thread_key in self.steps
            and (await gitlab.get_merge_request(issuable.iid)).has_blocking_threads
        ):
            await self.apply_once(f"resolve.{key}", partial(gitlab.resolve_thread, issuable.iid, thread_id))

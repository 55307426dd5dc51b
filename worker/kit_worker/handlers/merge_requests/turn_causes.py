"""The causes of a turn: validates them, acknowledges them, and delivers their notes to the agent in batches.

A note is answered only by a job whose agent received it. The others pass to a successor job.
"""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from kit_core.domain.causes import (
    PLANNING_TURN,
    STATUS_TURN,
    Cause,
    NotePayload,
    Payload,
    TurnPayload,
    copy_causes,
    filter_causes,
)
from kit_core.domain.gitlab import Note
from kit_core.domain.merge_request_state import TurnSnapshot
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import Status
from kit_core.gitlab.errors import RequestRefusedError
from kit_core.store.causes import claim_cause, reassign_pending_causes
from kit_worker.flows.models import PromptComment
from kit_worker.flows.prompts import select_first_comment_batch
from kit_worker.jobs.authorization import get_authorization_failure, record_rejection, validate_note_cause
from kit_worker.jobs.effects import ACKNOWLEDGEMENT_EMOJI
from kit_worker.merge_requests.snapshot import MergeRequestSnapshot
from kit_worker.merge_requests.task import build_prompt_comments

type TurnCause = Cause[NotePayload | TurnPayload]

MAX_ACKNOWLEDGED_NOTE_COUNT = 10
# Steps by cause key: the agent was given the note, and the agent's saved session contains it.
_SENT_STEP_PREFIX = "sent."
_SAVED_STEP_PREFIX = "told."


class TurnCauses:
    def __init__(self, snapshot: MergeRequestSnapshot, causes: Iterable[TurnCause]) -> None:
        self._snapshot, self._context = snapshot, snapshot.context
        self.causes: list[Cause[Any]] = list(causes)
        self.rejection_reason = Reason(ReasonCode.NO_CAUSE_LEFT)  # of the last cause that was rejected
        self.pending_causes: list[Cause[NotePayload]] = []  # for a later prompt of this turn
        self._last_batch: list[Cause[NotePayload]] = []

    @property
    def note_causes(self) -> list[Cause[NotePayload]]:
        return filter_causes(self.causes, NotePayload)

    @property
    def payloads(self) -> list[Payload]:
        return [cause.payload for cause in self.causes]

    def list_mention_notes(self) -> list[Note]:
        """Return the notes that address the role directly, oldest first."""
        note_ids = {cause.payload.note_id for cause in self.note_causes if cause.payload.is_direct}
        return [note for note in self._snapshot.discussion.notes if note.id in note_ids]

    async def validate_new_turn(self) -> None:
        """Add the notes that are queued for the same role, and keep the causes that are valid."""
        self.causes = await self._validate_causes([*self.causes, *await self._take_queued_notes()])

    async def validate_resumed_turn(self, turn: TurnSnapshot) -> None:
        """Validate the notes that joined during an earlier attempt, which may have ended before it did that."""
        later_causes = self._list_later_causes(turn)
        valid_causes = await self._validate_causes(later_causes)
        self.causes = [cause for cause in self.causes if cause not in later_causes] + valid_causes

    async def select_first_prompt_keys(self) -> list[str]:
        _, remaining_causes = await self._split_first_batch(self.note_causes)
        return [cause.key for cause in self.causes if cause not in remaining_causes]

    def begin_delivery(self, turn: TurnSnapshot) -> None:
        """Queue the notes that the first prompt lacks. An earlier attempt's session may lack one that was only sent."""
        steps = self._context.steps
        self.pending_causes = [
            cause for cause in self._list_later_causes(turn) if _SAVED_STEP_PREFIX + cause.key not in steps
        ]

    async def take_next_batch(self) -> list[PromptComment]:
        """Return the comments for the agent's next request. By now its session holds the previous batch."""
        steps = self._context.steps
        for cause in self._last_batch:
            await steps.record_flag(_SAVED_STEP_PREFIX + cause.key)
        new_causes = await self._validate_causes(await self._take_queued_notes())
        self.causes += new_causes
        candidates = [*self.pending_causes, *new_causes]
        await self.acknowledge_causes(candidates)
        comments, self.pending_causes = await self._split_first_batch(candidates)
        self._last_batch = [cause for cause in candidates if cause not in self.pending_causes]
        for cause in self._last_batch:
            await steps.record_flag(_SENT_STEP_PREFIX + cause.key)
        return list(comments)

    def requeue_undelivered_notes(self, turn: TurnSnapshot) -> None:
        """Move the notes that no prompt of this job held to a successor, so that this job does not answer them."""
        job, steps = self._context.job, self._context.steps
        undelivered = [
            cause
            for cause in self._list_later_causes(turn)
            if not any(prefix + cause.key in steps for prefix in (_SENT_STEP_PREFIX, _SAVED_STEP_PREFIX))
        ]
        if undelivered:
            self.causes = [cause for cause in self.causes if cause not in undelivered]
            self._snapshot.successor_jobs.append(
                job.build_successor(copy_causes(undelivered, job.id), is_mention=job.mention)
            )

    async def acknowledge_causes(self, causes: Sequence[Cause[Any]]) -> None:
        """Add an emoji to each note of `causes`, and to the merge request for a label. A refusal is ignored."""
        note_ids = [cause.payload.note_id for cause in filter_causes(causes, NotePayload)]
        is_first_turn = len(note_ids) < len(causes) and not self._snapshot.state.delivered_context
        is_labeled = is_first_turn or any(cause.key.startswith("label:") for cause in causes)

        async def award_emoji(note_id: int | None) -> None:
            action = partial(self._context.gitlab.award_emoji, self._snapshot.reference, ACKNOWLEDGEMENT_EMOJI, note_id)
            with suppress(RequestRefusedError):
                await self._context.effects.apply_once(f"seen.{note_id or 'label'}", action)

        await asyncio.gather(
            *map(award_emoji, [*note_ids[-MAX_ACKNOWLEDGED_NOTE_COUNT:], *([None] if is_labeled else [])])
        )

    def _list_later_causes(self, turn: TurnSnapshot) -> list[Cause[NotePayload]]:
        return [cause for cause in self.note_causes if cause.key not in turn.cause_keys]

    async def _take_queued_notes(self) -> list[Cause[NotePayload]]:
        async with self._context.begin_write() as conn:
            causes = await reassign_pending_causes(conn, self._context.job)
        if causes:  # a note that was posted after the discussion was read would be rejected as nonexistent
            await self._snapshot.refresh_notes()
        return causes

    async def _split_first_batch(
        self, causes: Sequence[Cause[NotePayload]]
    ) -> tuple[Sequence[PromptComment], list[Cause[NotePayload]]]:
        """Return the comments of `causes` that fit one prompt, and the causes of the others."""
        note_ids = {cause.payload.note_id for cause in causes}
        notes = [note for note in self._snapshot.discussion.notes if note.id in note_ids]
        comments = await build_prompt_comments(self._snapshot, notes)
        batch = select_first_comment_batch(comments)
        remaining_ids = {comment.id for comment in comments[len(batch) :]}
        return batch, [cause for cause in causes if cause.payload.note_id in remaining_ids]

    async def _validate_causes(self, causes: Iterable[Cause[Any]]) -> list[Cause[Any]]:
        """Return those of `causes` that GitLab confirms, and record the rejection of the others."""
        valid_causes = []
        for cause in causes:
            if reason := await self._get_rejection_reason(cause.payload):
                self.rejection_reason = reason
                await record_rejection(self._context, cause, reason)
            else:
                valid_causes.append(cause)
        return valid_causes

    async def _get_rejection_reason(self, payload: Payload) -> Reason | None:
        snapshot = self._snapshot
        if not snapshot.is_open:
            return Reason(ReasonCode.MERGE_REQUEST_STATE, state=snapshot.merge_request.state)
        if isinstance(payload, NotePayload):
            return await validate_note_cause(self._context, snapshot.discussion.notes_by_id.get(payload.note_id))
        if payload == PLANNING_TURN:
            return None if snapshot.labels.status is Status.PROPOSED else Reason(ReasonCode.NO_LONGER_PROPOSED)
        return await self._claim_status_turn()

    async def _claim_status_turn(self) -> Reason | None:
        """Claim the turn of the current status for this job. Returns why that is not possible, or None."""
        snapshot, context, labels = self._snapshot, self._context, self._snapshot.labels
        if not snapshot.is_managed or labels.status is None:
            last_addition = next((event for event in reversed(snapshot.label_events) if event.added), None)
            failure = await get_authorization_failure(context, last_addition.user) if last_addition else None
            return failure or Reason(ReasonCode.NO_VALID_STATUS)
        if labels.role is None:
            return Reason(ReasonCode.STATUS_SELECTS_NO_ROLE, status=labels.status)
        if labels.role != context.job.role:
            return Reason(ReasonCode.STATUS_SELECTS_OTHER_ROLE, status=labels.status, role=labels.role)
        if snapshot.is_user_design and labels.role == labels.kind.author_role:
            return Reason(ReasonCode.USER_AUTHORED_DESIGN)
        async with context.begin_write() as conn:
            owner_id = await claim_cause(conn, context.job, Cause(snapshot.turn_key, STATUS_TURN), context.now)
        return None if owner_id == context.job.id else Reason(ReasonCode.DUPLICATE_TURN, job_id=owner_id)

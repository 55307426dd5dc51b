"""Derives a merge request's status from its label events, so that all workers agree on it."""

from collections import Counter
from collections.abc import Collection, Iterable

from kit_core.domain.gitlab import LabelEvent
from kit_core.domain.label_state import LabelState
from kit_core.domain.status import DESIGN_APPROVED_LABEL, KINDS_BY_LABEL, STATUSES_BY_LABEL, Kind, Status


def replay_label_history(
    history: Iterable[LabelEvent],
    *,
    own_event_ids: Collection[int],
    user_event_ids: Collection[int],
    is_opened_by_bot: bool = False,
    kinds_only: bool = False,
) -> LabelState:
    """Replay `history`. `user_event_ids` are the events of authorized users, and `own_event_ids` those of our bot.

    No other event sets a status. The bot's events neither start work on a user's merge request nor leave `blocked`.
    The bot removes the old label when it sets a status. So a user's label that is still present was either never
    handled or added during the bot's write, and it takes precedence in both cases.
    """
    status_events: dict[Status, LabelEvent] = {}  # the valid addition of each present status
    kinds: dict[Kind, None] = {}  # an ordered set
    present_statuses: set[Status] = set()
    visited_statuses: set[Status] = set()
    status = status_before_block = pending_status = pending_event = requester = None
    addition_counts: Counter[Status] = Counter()  # since the last `blocked`
    cycle_count_at_block, is_design_approved = 0, False
    for event in sorted(history, key=lambda event: event.id):
        is_by_user = event.id in user_event_ids
        event_status, event_kind = STATUSES_BY_LABEL.get(event.label or ""), KINDS_BY_LABEL.get(event.label or "")

        # Presence and cycles count the events of every account.
        if event_status:
            (present_statuses.add if event.added else present_statuses.discard)(event_status)
            if event.added and event_status is Status.BLOCKED:
                if status is not Status.BLOCKED:  # restoring the label that another bot removed keeps the count
                    cycle_count_at_block = max(addition_counts.values(), default=0)
                addition_counts.clear()
            elif event.added and event_status in (Status.REVIEW, Status.TESTING):
                addition_counts[event_status] += 1
        if event.label == DESIGN_APPROVED_LABEL:
            is_design_approved = event.added and is_by_user

        is_by_bot = event.id in own_event_ids and (is_opened_by_bot or requester is not None)
        if not (is_by_user or (is_by_bot and status is not Status.BLOCKED)):
            continue
        if is_by_user and event.added and (event_status or event_kind):
            requester = event.user
        if event_status and event.added:
            if is_by_user or event_status not in status_events:  # restoring a removed label starts no new turn
                status_events[event_status] = event
            visited_statuses.add(event_status)
            pending_status = None
        elif event_status:
            status_events.pop(event_status, None)
            if event_status is status is Status.BLOCKED:
                pending_status, pending_event = status_before_block or Status.PLANNING, event
        elif event_kind and event.added:
            kinds[event_kind] = kinds.pop(event_kind, None)  # the latest addition goes last
            if not status_events and not pending_status:
                pending_status, pending_event = Status.PLANNING, event
        elif event_kind:
            kinds.pop(event_kind, None)
            pending_status = pending_status if kinds else None

        status = max(
            status_events,
            key=lambda key: (status_events[key].id in user_event_ids, status_events[key].id),
            default=None,
        )
        if status is Status.BLOCKED:
            status_events = {status: status_events[status]}
        elif status:
            status_before_block = status

    if kinds_only and not kinds:
        return LabelState()
    return LabelState(
        kind=next(reversed(kinds), Kind.TASK),
        has_kind=bool(kinds),
        status=status,
        status_event=status_events[status] if status else None,
        is_set_by_user=status is not None and status_events[status].id in user_event_ids,
        pending_status=pending_status,
        pending_event=pending_event if pending_status else None,
        cycle_count=cycle_count_at_block if status is Status.BLOCKED else max(addition_counts.values(), default=0),
        is_design_approved=is_design_approved,
        requester=requester,
        present_statuses=frozenset(present_statuses),
        visited_statuses=frozenset(visited_statuses),
    )

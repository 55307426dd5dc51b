"""Builds label histories from a compact notation, in which `user+review own-review` is an addition and a removal.

The accounts are an authorized `user`, our `own` bot, another `bot` and a `deleted` user. `?` is a deleted label.
"""

from datetime import UTC, datetime

from hypothesis import strategies as st

from kit_core.domain.gitlab import LabelEvent, User
from kit_core.domain.label_state import LabelState
from kit_core.domain.status import DESIGN_APPROVED_LABEL, Kind, Status
from kit_core.policy.label_history import replay_label_history

USERS = {"user": User(1, "maintainer"), "own": User(2, "agency"), "bot": User(3, "triage"), "deleted": None}
EVENT_TOKENS = st.builds(
    "{}{}{}".format,
    st.sampled_from(list(USERS)),
    st.sampled_from("+-"),
    st.sampled_from([*Status, "task", "spec", "?"]),
)
_LABELS = {name: name.label for name in (*Kind, *Status)} | {DESIGN_APPROVED_LABEL: DESIGN_APPROVED_LABEL, "?": None}


def replay_events(history: str, **options: bool) -> LabelState:
    """Return the label state after the events in `history`. `options` are passed to `replay_label_history`."""
    events = []
    for event_id, token in enumerate(history.split(), 1):
        account, sign, name = token.partition("+" if "+" in token else "-")
        events.append(
            LabelEvent(event_id, _LABELS[name], sign == "+", USERS[account], datetime(2030, 1, 1, tzinfo=UTC))
        )
    return replay_label_history(
        events,
        own_event_ids={event.id for event in events if event.user is USERS["own"]},
        user_event_ids={event.id for event in events if event.user is USERS["user"]},
        **options,
    )

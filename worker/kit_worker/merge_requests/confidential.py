"""Stops the work on a merge request when an issue that its task came from becomes confidential."""

from kit_core.messages.merge_requests import format_confidential_issue_notice
from kit_core.store.sessions import delete_lane_sessions
from kit_sync.index import parse_issue_iid
from kit_worker.merge_requests.labels import block_merge_request
from kit_worker.merge_requests.snapshot import MergeRequestSnapshot


async def stop_if_issue_is_confidential(snapshot: MergeRequestSnapshot) -> bool:
    """Block the merge request and delete its agents' sessions, once for each such issue. Returns whether it did."""
    context, state = snapshot.context, snapshot.state
    if (own_iid := parse_issue_iid(snapshot.marker)) and own_iid not in state.issue_iids:
        state.issue_iids.append(own_iid)
    for iid in set(state.issue_iids) - set(state.confidential_issue_iids):
        if (issue := await snapshot.get_issue(iid)) and issue.confidential:
            async with context.begin_write() as conn:
                await delete_lane_sessions(conn, context.project.id, context.job.lane)
            notice = format_confidential_issue_notice(iid)
            if snapshot.is_managed:
                await block_merge_request(snapshot, notice)
            else:
                await context.effects.post_note(
                    "confidential", snapshot.reference, f"The agents have stopped. {notice}"
                )
            snapshot.state.confidential_issue_iids.append(iid)
            return True
    return False

"""Webhook payloads with only the fields that routing reads."""

ACCEPTOR_SECRET = "the-hook-secret"


def build_note_payload(body="@kit-developer please fix", id=1, iid=7, username="maintainer", labels=()):
    return {
        "object_kind": "note",
        "user": {"id": 2, "username": username},
        "project": {"id": 1, "path_with_namespace": "demo/shop"},
        "object_attributes": {"id": id, "note": body, "noteable_type": "MergeRequest"},
        "merge_request": {"iid": iid, "state": "opened", "labels": [{"title": label} for label in labels]},
    }


def build_label_change_payload(before, after):
    previous, current = ([{"title": label} for label in labels] for labels in (before, after))
    return {
        "object_kind": "merge_request",
        "user": {"id": 2, "username": "maintainer"},
        "project": {"id": 1, "path_with_namespace": "demo/shop"},
        "object_attributes": {"iid": 7, "action": "update", "state": "opened", "updated_at": "2030-01-01 00:00:00 UTC"},
        "labels": current,
        "changes": {"labels": {"previous": previous, "current": current}},
    }

"""Converts GitLab's API responses to domain types. Fields that older versions or list endpoints omit get a default."""

import re
from datetime import datetime

from kit_core.domain.gitlab import DiffRefs, Issue, LabelEvent, MergeRequest, Note, Pipeline, PipelineJob, Project, User
from kit_core.gitlab.transport import Json

# With timestamps enabled, a runner prefixes each line with the time and the stream. "+" continues the previous line.
_TIMESTAMP_REGEX = r"\d{4}-\d\d-\d\dT[\d:.]{8,18}Z [\da-f]{2}[OE]"
_LINE_PREFIX_PATTERN = re.compile(rf"\n{_TIMESTAMP_REGEX}\+|^{_TIMESTAMP_REGEX}[ +]", re.MULTILINE)
_CONTROL_SEQUENCE_PATTERN = re.compile(r"\x1b\[[\d;]*[A-Za-z]|section_(?:start|end):\d+:[^\r\n]{0,300}\r")


def parse_user(data: Json) -> User:
    return User(data["id"], data["username"])


def _parse_optional_user(data: Json | None) -> User | None:
    return parse_user(data) if data else None


def parse_project(data: Json) -> Project:
    return Project(
        id=data["id"],
        path=data["path_with_namespace"],
        web_url=data["web_url"],
        default_branch=None if data.get("empty_repo") else data.get("default_branch"),
        archived=bool(data.get("archived")),
        merge_method=data.get("merge_method") or "merge",
        pipeline_must_succeed=bool(data.get("only_allow_merge_if_pipeline_succeeds")),
        ci_config_path=data.get("ci_config_path") or ".gitlab-ci.yml",
        issues_enabled=data.get("issues_enabled", True),
        ci_enabled=data.get("jobs_enabled", True),
        auto_devops_enabled=bool(data.get("auto_devops_enabled")),
        squash_by_default=data.get("squash_option") in ("always", "default_on"),
        remove_source_branch_by_default=bool(data.get("remove_source_branch_after_merge")),
    )


def parse_pipeline(data: Json) -> Pipeline:
    return Pipeline(
        id=data["id"],
        sha=data["sha"],
        status=data["status"],
        source=data.get("source") or "",
        web_url=data.get("web_url") or "",
        ref=data.get("ref") or "",
        has_config_error=bool(data.get("yaml_errors")),
    )


def parse_pipeline_job(data: Json) -> PipelineJob:
    url = data.get("target_url") or data.get("web_url") or ""
    return PipelineJob(data["id"], data["name"], data["status"], bool(data.get("allow_failure")), url)


def parse_job_log(trace: bytes) -> str:
    """Return `trace` as text, without timestamps, ANSI escape sequences and section markers."""
    return _CONTROL_SEQUENCE_PATTERN.sub("", _LINE_PREFIX_PATTERN.sub("", trace.decode(errors="replace")))


def parse_merge_request(data: Json) -> MergeRequest:
    refs = data.get("diff_refs") or {}
    shas = [refs.get(name) or "" for name in ("base_sha", "start_sha", "head_sha")]
    merged_sha = data.get("merge_commit_sha") or data.get("squash_commit_sha") or data.get("sha")
    return MergeRequest(
        iid=data["iid"],
        title=data["title"],
        description=data.get("description") or "",
        state=data["state"],
        draft=bool(data.get("draft", data.get("work_in_progress"))),
        labels=tuple(data["labels"]),
        author=_parse_optional_user(data.get("author")),
        source_branch=data["source_branch"],
        target_branch=data["target_branch"],
        sha=data.get("sha"),
        is_from_fork=data["source_project_id"] != data["target_project_id"],
        web_url=data["web_url"],
        created_at=datetime.fromisoformat(data["created_at"]),
        updated_at=datetime.fromisoformat(data["updated_at"]),
        merged_sha=merged_sha if data["state"] == "merged" else None,
        merged_at=datetime.fromisoformat(data["merged_at"]) if data.get("merged_at") else None,
        merge_status=data.get("detailed_merge_status") or "unchecked",
        has_conflicts=bool(data.get("has_conflicts")),
        reviewers=tuple(map(parse_user, data.get("reviewers") or ())),
        diff_refs=DiffRefs(*shas) if all(shas) else None,
        pipeline=parse_pipeline(data["head_pipeline"]) if data.get("head_pipeline") else None,
        auto_merge=bool(data.get("merge_when_pipeline_succeeds")),
        squash_on_merge=bool(data.get("squash_on_merge", data.get("squash"))),
        has_blocking_threads=not data.get("blocking_discussions_resolved", True),
    )


def parse_issue(data: Json) -> Issue:
    return Issue(
        iid=data["iid"],
        title=data["title"],
        description=data.get("description") or "",
        state=data["state"],
        labels=tuple(data["labels"]),
        author=_parse_optional_user(data.get("author")),
        confidential=bool(data.get("confidential")),
        web_url=data["web_url"],
        created_at=datetime.fromisoformat(data["created_at"]),
        updated_at=datetime.fromisoformat(data["updated_at"]),
        notes_count=data.get("user_notes_count") or 0,
    )


def parse_label_event(data: Json) -> LabelEvent:
    return LabelEvent(
        id=data["id"],
        label=(data.get("label") or {}).get("name"),
        added=data["action"] == "add",
        user=_parse_optional_user(data.get("user")),
        at=datetime.fromisoformat(data["created_at"]),
    )


def parse_note(data: Json, discussion_id: str = "") -> Note:
    position = data.get("position") or {}
    return Note(
        id=data["id"],
        discussion_id=discussion_id,
        author=_parse_optional_user(data.get("author")),
        body=data.get("body") or "",
        created_at=datetime.fromisoformat(data["created_at"]),
        updated_at=datetime.fromisoformat(data["updated_at"]),
        system=bool(data.get("system")),
        internal=bool(data.get("internal") or data.get("confidential")),
        resolvable=bool(data.get("resolvable")),
        resolved=bool(data.get("resolved")),
        resolved_by=_parse_optional_user(data.get("resolved_by")),
        path=position.get("new_path") or position.get("old_path"),
        line=position.get("new_line") or position.get("old_line"),
    )

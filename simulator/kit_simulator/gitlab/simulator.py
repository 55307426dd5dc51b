"""The Python API of the simulator: starts the server, creates records, injects faults and exposes the logs."""

import ssl
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Self

import httpx

from kit_simulator.gitlab import ci_config, git_http
from kit_simulator.gitlab.actions import commits, issuables, merging, notes, pipelines
from kit_simulator.gitlab.actions.commits import FileAction
from kit_simulator.gitlab.actions.edits import Edit
from kit_simulator.gitlab.app import Application
from kit_simulator.gitlab.identity import OAuthApplication, write_certificates
from kit_simulator.gitlab.model import (
    FINISHED_STATUSES,
    Group,
    Hook,
    Issuable,
    Issue,
    MergeRequest,
    Note,
    Pipeline,
    Project,
    Push,
)
from kit_simulator.gitlab.repository import ZERO_SHA, File, Signature
from kit_simulator.gitlab.settings import Settings
from kit_simulator.gitlab.state import GitLabState
from kit_simulator.gitlab.users import User
from kit_simulator.gitlab.webhooks import EVENT_NAMES
from kit_simulator.serving import serve_in_thread


def _to_bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _read_directory(directory: Path) -> dict[str, File | None]:
    """Return the files under `directory` by relative path, with their git modes."""
    if not directory.is_dir():
        raise NotADirectoryError(directory)
    files: dict[str, File | None] = {}
    for path in sorted(directory.rglob("*")):
        relative_path = path.relative_to(directory)
        if {".git", "__pycache__"} & set(relative_path.parts):
            continue
        if path.is_symlink():
            files[relative_path.as_posix()] = File(bytes(path.readlink()), "120000")
        elif path.is_file():
            files[relative_path.as_posix()] = File(
                path.read_bytes(), "100755" if path.stat().st_mode & 0o100 else "100644"
            )
    return files


class GitLab:
    """A simulated GitLab that serves HTTP while it is entered as a context manager. Its methods are thread-safe."""

    def __init__(
        self,
        data_dir: Path,
        *,
        port: int = 0,
        host: str = "127.0.0.1",
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
        premium: bool = False,
        sub_path: str = "",
        tls: bool = False,
    ):
        self.settings = Settings(premium=premium)
        self.state = GitLabState(data_dir, clock, self.settings)
        self.faults = self.state.faults
        self._app = Application(self.state, f"/{sub_path.strip('/')}".rstrip("/"))
        self.requests = self._app.requests
        self.git_requests = self._app.git_requests
        self.deliveries = self.state.webhooks.deliveries
        self.dropped_deliveries = self.state.webhooks.dropped_deliveries
        self.ca_bundle: Path | None
        self.ca_bundle, certificate = write_certificates(self.state.directory, host) if tls else (None, None)
        self._server = serve_in_thread(self._app, host, port, certificate=certificate)
        self._cleanup = ExitStack()
        git_http.install_pre_receive_hook(self.state.directory)

    def __enter__(self) -> Self:
        self.state.served_url = self._cleanup.enter_context(self._server) + self._app.sub_path
        return self

    def __exit__(self, *_: object) -> None:
        self.state.background.stop_event.set()
        self._cleanup.close()

    @property
    def url(self) -> str:
        return self.state.served_url

    def api(self, user: User) -> httpx.Client:
        """Return a client for `/api/v4` that authenticates as `user`. It is closed with the simulator."""
        headers = {"PRIVATE-TOKEN": user.token}
        ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.ca_bundle:
            ssl_context.load_verify_locations(self.ca_bundle)
        client = httpx.Client(
            base_url=f"{self.url}/api/v4", headers=headers, timeout=60, trust_env=False, verify=ssl_context
        )
        return self._cleanup.enter_context(client)

    def clone_url(self, project: Project, user: User) -> str:
        """Return the git URL of `project` with the token of `user` as its password."""
        return f"{self.url}/{project.path}.git".replace("://", f"://oauth2:{user.token}@", 1)

    def wait_for_hooks(self, timeout: float = 60) -> None:
        """Wait up to `timeout` seconds until no delivery, delayed head update or `run_ci` pipeline is pending."""
        self.state.background.wait_until_idle(timeout)

    def add_user(self, username: str, bot: bool = False, admin: bool = False, *, name: str | None = None) -> User:
        return self.state.add_user(username, bot=bot, admin=admin, name=name)

    def add_token(self, user: User, scopes: Sequence[str] = ("api",), expires_at: datetime | None = None) -> str:
        return self.state.add_token(user, scopes, expires_at).value

    def delete_user(self, user: User) -> None:
        self.state.delete_user(user)

    def add_group(self, path: str, members: Mapping[User, int] | None = None, visibility: str = "internal") -> Group:
        """Create the group at `path` if it is missing, and add `members` with their access levels."""
        group = self.state.ensure_group(path, visibility)
        group.members.update(members or {})
        return group

    def add_project(
        self,
        path: str,
        files: Mapping[str, str | bytes] | Path | None = None,
        members: Mapping[User, int] | None = None,
        visibility: str = "internal",
        default_branch: str = "main",
    ) -> Project:
        """Create a project and its groups. `files`, a mapping or a directory, is the initial commit, if any."""
        group_path, _, slug = path.rpartition("/")
        if not group_path:
            raise ValueError(f"The project path {path!r} must include a group, as in demo/{path}")
        if isinstance(files, Path):
            contents = _read_directory(files)
        else:
            contents = {name: File(_to_bytes(content)) for name, content in (files or {}).items()}
        project = self.state.add_project(
            slug, self.state.ensure_group(group_path, visibility), visibility, default_branch, None
        )
        with project.lock:
            project.members.update(members or {})
            if contents:
                author = Signature("Maintainer", "maintainer@example.com", self.state.get_time())
                sha = project.repository.write_commit(None, contents, "Initial commit\n", author, author)
                project.repository.set_ref(f"refs/heads/{default_branch}", sha)
                self.state.protect_branch(project, default_branch)
        return project

    def add_hook(
        self, project: Project, url: str, *, token: str | None = None, signing_token: str | None = None
    ) -> Hook:
        """Add a webhook with every trigger enabled."""
        hook = Hook(
            self.state.allocate_id("hook"),
            project,
            url,
            self.state.get_time(),
            dict.fromkeys(EVENT_NAMES, True),
            token,
            signing_token,
        )
        with project.lock:
            project.hooks[hook.id] = hook
        return hook

    def commit(
        self,
        project: Project,
        user: User,
        branch: str,
        files: Mapping[str, str | bytes | None],
        message: str = "Change files",
    ) -> str:
        """Commit `files` to `branch` with the effects of a push, and return the SHA.

        A None value deletes the file. A new branch starts from the default branch.
        """
        actions = [
            FileAction("delete", path) if content is None else FileAction("write", path, _to_bytes(content))
            for path, content in files.items()
        ]
        with project.lock:
            start = None if branch in project.repository.branches else project.default_branch
            return commits.create_commit(project, user, branch, message, actions, start=start)

    def read_file(self, project: Project, path: str, ref: str = "HEAD") -> bytes | None:
        sha = project.repository.resolve_ref(ref)
        entry = project.repository.get_entry(sha, path) if sha else None
        return project.repository.read_blob(entry.sha) if entry else None

    def add_merge_request(
        self,
        project: Project,
        user: User,
        source_branch: str,
        title: str,
        *,
        description: str | None = None,
        labels: Sequence[str] = (),
        target_branch: str | None = None,
    ) -> MergeRequest:
        with project.lock:
            edit = Edit(title, description, list(labels))
            return issuables.create_merge_request(
                project, user, source_branch, project, target_branch or project.default_branch, edit
            )

    def add_issue(
        self,
        project: Project,
        user: User,
        title: str,
        *,
        description: str | None = None,
        labels: Sequence[str] = (),
        confidential: bool = False,
    ) -> Issue:
        with project.lock:
            return issuables.create_issue(
                project, user, Edit(title, description, list(labels), confidential=confidential)
            )

    def add_note(
        self, issuable: Issuable, user: User, body: str, *, reply_to: Note | None = None, internal: bool = False
    ) -> Note | None:
        """Post a note and return it, or return None if `body` contains only quick actions."""
        with issuable.project.lock:
            return notes.post_note(
                issuable, user, body, internal=internal, reply_to=reply_to.discussion_id if reply_to else None
            ).note

    def set_labels(
        self, issuable: Issuable, user: User, *, add: Sequence[str] = (), remove: Sequence[str] = ()
    ) -> None:
        with issuable.project.lock:
            issuables.update_issuable(issuable, user, Edit(add_labels=list(add), remove_labels=list(remove)))

    def add_pipeline(
        self,
        project: Project,
        ref: str,
        sha: str | None = None,
        jobs: pipelines.JobResults | None = None,
        *,
        user: User | None = None,
        allow_failure: Sequence[str] = (),
        yaml_errors: str | None = None,
    ) -> Pipeline:
        """Add a pipeline. With `yaml_errors`, it has failed and has no jobs.

        `ref` is a branch, `refs/merge-requests/N/head` for a merge request pipeline, or `refs/merge-requests/N/merge`
        with the merge commit's `sha` for a merged-results pipeline.
        """
        with project.lock:
            commit = project.repository.resolve_ref(sha or ref)
            if commit is None:
                raise ValueError(f"{project.path} has no commit {sha or ref}")
            source = "merge_request_event" if ref.startswith("refs/merge-requests/") else "push"
            pipeline_user = user or next(iter(project.members or self.state.users.values()))
            pipeline = pipelines.create_pipeline(project, pipeline_user, ref, commit, source)
            if ref.startswith("refs/") and ref.endswith("/merge"):
                pipeline.source_sha = project.repository.commit(commit).parents[-1]
            if yaml_errors:
                pipeline.yaml_errors = yaml_errors
                pipelines.set_pipeline_status(pipeline, "failed")
                return pipeline
            jobs = {"test": "running"} if jobs is None else jobs
            for name in jobs:
                pipelines.add_job(pipeline, name, pipeline_user).allow_failure = name in allow_failure
            self.finish_pipeline(pipeline, jobs)
            return pipeline

    def add_child_pipeline(
        self, parent: Pipeline, name: str, jobs: pipelines.JobResults, *, depend: bool = False
    ) -> Pipeline:
        """Add the trigger job `name` to `parent`, and its child pipeline. `depend` is `strategy: depend`."""
        with parent.project.lock:
            child = pipelines.create_child_pipeline(parent, name, depend=depend)
            self.finish_pipeline(child, jobs)
            return child

    def finish_pipeline(self, pipeline: Pipeline, jobs: pipelines.JobResults | None = None) -> None:
        """Record the results in `jobs`. By default, every unfinished job succeeds."""
        with pipeline.project.lock:
            unfinished_names = [
                job.name
                for job in pipeline.latest_jobs
                if job.status not in FINISHED_STATUSES and not (job.external or job.downstream)
            ]
            pipelines.record_results(pipeline, dict.fromkeys(unfinished_names, "success") if jobs is None else jobs)
            merging.run_auto_merges(pipeline.project)

    def run_ci(self, project: Project, jobs: Mapping[str, Callable[[str, str], str | tuple[str, str]]]) -> None:
        """Start a pipeline on every push. `jobs` maps each job name to a function from branch and SHA to the result."""

        def run_jobs(pipeline: Pipeline) -> None:
            self.finish_pipeline(pipeline, {name: job(pipeline.ref, pipeline.sha) for name, job in jobs.items()})

        def start_pipeline(push: Push) -> None:
            if push.project is not project:
                return
            has_config = project.repository.get_entry(push.sha, ".gitlab-ci.yml") is not None
            if has_config and not push.skip_ci and (errors := ci_config.list_errors(project, push.user, push.sha)):
                self.add_pipeline(project, push.branch, push.sha, user=push.user, yaml_errors=errors[0])
            else:
                running_jobs = {} if push.skip_ci else dict.fromkeys(jobs, "running")
                pipeline = self.add_pipeline(project, push.branch, push.sha, running_jobs, user=push.user)
                if running_jobs:
                    self.state.background.start_task(partial(run_jobs, pipeline))

        self.state.push_listeners.append(start_pipeline)

    def id_token(
        self,
        project: Project,
        user: User,
        ref: str | None = None,
        sha: str | None = None,
        aud: str | list[str] | None = None,
        expires_in: int = 300,
        **claims: object,
    ) -> str:
        """Return the ID token that a CI job on `ref` gets from `id_tokens`. `claims` add or replace claims."""
        ref = ref or project.default_branch
        group = project.hierarchy[-2]
        job_claims = {
            "namespace_id": group.id,
            "namespace_path": group.path,
            "project_id": project.id,
            "project_path": project.path,
            "user_id": user.id,
            "user_login": user.username,
            "user_email": user.email,
            "pipeline_id": self.state.allocate_id("pipeline"),
            "pipeline_source": "push",
            "job_id": self.state.allocate_id("job"),
            "ref": ref,
            "ref_type": "branch",
            "ref_path": f"refs/heads/{ref}",
            "ref_protected": "true" if project.list_protections(ref) else "false",
            "sha": sha or project.repository.branches.get(ref, ZERO_SHA),
            "project_visibility": project.visibility,
            "jti": uuid.uuid4(),
            "iss": self.state.url,
            "sub": f"project_path:{project.path}:ref_type:branch:ref:{ref}",
        }
        string_claims = {name: str(value) for name, value in job_claims.items()}
        validity_claims = {"aud": aud or self.state.url, "nbf": int(time.time()) - 5}
        return self.state.identity.sign_token({**string_claims, **validity_claims, **claims}, expires_in)

    def rotate_signing_key(self) -> None:
        self.state.identity.rotate_key()

    def add_oauth_application(self, redirect_uri: str) -> OAuthApplication:
        application = OAuthApplication(redirect_uri)
        self.state.identity.applications[application.client_id] = application
        return application

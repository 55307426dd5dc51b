"""What a Maintainer does in GitLab, with issues and merge requests named by their case."""

from tests.upgrade.agents import format_title, parse_case


class Maintainer:
    def __init__(self, installation):
        self._gitlab, self._user, self._api = installation.gitlab, installation.maintainer, installation.api

    def get_project(self, path):
        return self._gitlab.state.paths[path]

    def get_merge_request(self, case):
        """Return the first merge request of `case`."""
        return self._list_issuables(case, lambda project: project.merge_requests)[0]

    def get_issue(self, case, project_path=None):
        """Return the first issue of `case`, in any project unless `project_path` is given."""
        issues = self._list_issuables(case, lambda project: project.issues)
        return next(issue for issue in issues if project_path in (None, issue.project.path))

    def get_reference(self, case):
        """Return the argument by which `kit` commands name the merge request of `case`."""
        merge_request = self.get_merge_request(case)
        return f"{merge_request.project.path}{merge_request.reference}"

    def _list_issuables(self, case, get_issuables):
        return [
            issuable
            for project in self._gitlab.state.projects.values()
            for issuable in list(get_issuables(project).values())
            if parse_case(issuable.title) == case
        ]

    def push_files(self, project, branch, files, subject="Change files"):
        return self._gitlab.commit(project, self._user, branch, files, subject)

    def open_merge_request(self, project, case, status=None, kind="task"):
        self.push_files(project, case, {f"src/{case}.txt": "To do.\n"}, "Start")
        labels = [f"kit::{kind}", f"status::{status}"] if status else []
        return self._gitlab.add_merge_request(
            project, self._user, case, format_title(case), description="Do the work.", labels=labels
        )

    def open_issue(self, project, case, labels=()):
        return self._gitlab.add_issue(project, self._user, format_title(case), description="A defect.", labels=labels)

    def add_note(self, issuable, body, **options):
        return self._gitlab.add_note(issuable, self._user, body, **options)

    def edit_note(self, note, body):
        self._put(note.item, f"/notes/{note.id}", body=body)

    def set_labels(self, issuable, *, add=(), remove=()):
        self._gitlab.set_labels(issuable, self._user, add=add, remove=remove)

    def close_merge_request(self, merge_request):
        self._put(merge_request, "", state_event="close")

    def rebase_merge_request(self, merge_request):
        self._put(merge_request, "/rebase")

    def accept_merge_request(self, merge_request):
        self._api.get(self._get_url(merge_request)).raise_for_status()  # starts GitLab's mergeability check
        self._put(merge_request, "/merge")

    def add_pipeline(self, project, branch, status, log=""):
        return self._gitlab.add_pipeline(project, branch, jobs={"lint": (status, log)})

    def _get_url(self, merge_request):
        return f"/projects/{merge_request.project.id}/merge_requests/{merge_request.iid}"

    def _put(self, merge_request, path, **fields):
        self._api.put(self._get_url(merge_request) + path, json=fields).raise_for_status()

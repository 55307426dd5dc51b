"""The errors that views raise."""

from kit_core.errors import KitError


class RecordNotFoundError(KitError):
    """The requested record is not in the database."""


class JobNotFoundError(RecordNotFoundError):
    def __init__(self, job_id: int) -> None:
        super().__init__(f"There is no job {job_id}")


class ProjectNotConnectedError(RecordNotFoundError):
    """No connected project has the path `project_path`."""

    def __init__(self, project_path: str) -> None:
        super().__init__(f"{project_path} is not a connected project")
        self.project_path = project_path

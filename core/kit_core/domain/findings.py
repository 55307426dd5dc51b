"""The findings of a review."""

from typing import Literal

from pydantic import BaseModel

Severity = Literal["blocking", "suggestion", "nit"]


class Finding(BaseModel):
    severity: Severity
    title: str
    body: str = ""
    path: str | None = None
    line: int | None = None
    role: str = ""
    # Set once the finding is a thread in GitLab:
    id: int = 0
    thread: str = ""
    resolved: bool = False
    dismissed: bool = False  # a user resolved it

    def is_duplicate_of(self, other: Finding) -> bool:
        return (self.title.casefold(), self.path) == (other.title.casefold(), other.path)

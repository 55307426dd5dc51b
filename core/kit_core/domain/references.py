"""References to merge requests and issues."""

import re
from dataclasses import dataclass
from typing import Literal, Self


@dataclass(frozen=True, slots=True)
class IssuableReference:
    """A merge request (`!12`) or an issue (`#12`) of a project. Its string is also the name of its lane."""

    sign: Literal["!", "#"]
    iid: int

    def __str__(self) -> str:
        return f"{self.sign}{self.iid}"

    @property
    def is_merge_request(self) -> bool:
        return self.sign == "!"

    @property
    def command_lane(self) -> str:
        """The lane of jobs that must not wait for the issuable's own lane, such as `@kit stop`."""
        return f"commands{self}"

    @classmethod
    def from_lane(cls, lane: str) -> Self | None:
        """Return the issuable that `lane`, or its command lane, belongs to. Return None for any other lane."""
        match = re.search(r"([!#])(\d+)$", lane)
        return cls("!" if match[1] == "!" else "#", int(match[2])) if match else None

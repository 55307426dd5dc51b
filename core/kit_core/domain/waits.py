"""Conditions that a job or a merge request waits for."""

from dataclasses import dataclass
from datetime import datetime

from kit_core.domain.reasons import Reason


@dataclass(frozen=True, slots=True)
class WaitCondition:
    reason: Reason  # its message completes "waits for …"
    until: datetime | None = None  # when to check again, if no event resumes the job first
    requires_human: bool = False

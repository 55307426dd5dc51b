"""User accounts, access tokens and GitLab's access levels."""

from dataclasses import dataclass, field
from datetime import datetime

from kit_simulator.gitlab.repository import Signature

GUEST = 10
PLANNER = 15
REPORTER = 20
DEVELOPER = 30
MAINTAINER = 40
OWNER = 50


@dataclass(eq=False)
class User:
    id: int
    username: str
    name: str
    email: str
    created_at: datetime
    bot: bool = False
    admin: bool = False
    blocked: bool = False
    token: str = field(default="", repr=False)

    def signature(self, time: datetime) -> Signature:
        """Return the user's git author or committer identity at `time`."""
        return Signature(self.name, self.email, time)


@dataclass(eq=False)
class Token:
    id: int
    name: str
    value: str = field(repr=False)
    user: User
    scopes: list[str]
    created_at: datetime
    expires_at: datetime
    revoked: bool = False

    def is_active(self, now: datetime) -> bool:
        return not self.revoked and self.expires_at > now

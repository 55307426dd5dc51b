"""The settings of the simulated instance. docs/reference/simulator.md describes each one."""

from dataclasses import dataclass
from typing import Literal


@dataclass(slots=True)
class Settings:
    version: str = "19.1.0"
    premium: bool = False
    date_form: Literal["iso", "legacy"] = "iso"
    external_url: str | None = None
    allow_local_webhooks: bool = True
    auto_disable_hooks: bool = False
    webhook_timeout: float = 10
    push_event_hooks_limit: int = 3
    merge_hook_first: bool = False
    notes_per_minute: int | None = None
    requests_per_minute: int | None = None
    diff_max_files: int = 1000

    def is_version_at_least(self, major: int, minor: int) -> bool:
        return tuple(int(part) for part in self.version.split(".")[:2]) >= (major, minor)

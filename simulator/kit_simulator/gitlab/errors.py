"""Error responses with GitLab's status codes and bodies."""

from typing import Any


class Refusal(Exception):
    """An HTTP error response with the JSON body `{key: message}`."""

    def __init__(self, status: int, message: Any, *, key: str = "message", headers: dict[str, str] | None = None):
        super().__init__(f"{status}: {message}")
        self.status = status
        self.body = {key: message}
        self.headers = headers or {}


def build_parameter_error(message: str) -> Refusal:
    return Refusal(400, message, key="error")


def build_unauthorized_error() -> Refusal:
    return Refusal(401, "401 Unauthorized")


def build_forbidden_error(reason: str = "") -> Refusal:
    return Refusal(403, f"403 Forbidden - {reason}" if reason else "403 Forbidden")


def build_not_found_error(resource_name: str = "") -> Refusal:
    return Refusal(404, f"404 {resource_name} Not Found" if resource_name else "404 Not found")

"""Scripted and random fault injection.

In the methods of `Faults`, `path_regex` is searched in the request path, such as `/api/v4/projects/1/issues` or
`/demo/shop.git/git-receive-pack`. The `method` "*" matches all methods. A fault triggers `times` times, or until it is
cancelled if `times` is None. `user` restricts the fault to one account.
"""

import random
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from kit_simulator.gitlab.users import Token, User

REQUEST_FAULT_KINDS = ("fail", "lose_reply", "hang", "before")
HOOK_FAULT_KINDS = ("drop", "repeat", "reorder")


@dataclass(eq=False)
class Fault:
    """An injected fault. `pattern` is searched in a request path, event kind or branch name, depending on `kind`."""

    kind: str
    pattern: str = ""
    method: str = "*"
    times: int | None = 1
    user: User | str | None = None
    rate: float = 1.0  # the probability that a match triggers the fault
    status: int | None = None
    message: Any = None
    retry_after: int | None = None
    seconds: float | None = None
    action: Callable[[], object] | None = None
    hits: int = 0
    cancelled: bool = False
    triggered: threading.Event = field(default_factory=threading.Event, repr=False)

    def cancel(self) -> None:
        """Disable the fault, and release the requests and tasks that it delays."""
        self.cancelled = True

    def wait(self, timeout: float = 60) -> None:
        """Wait until the fault has triggered. Raise TimeoutError after `timeout` seconds."""
        if not self.triggered.wait(timeout):
            raise TimeoutError(f"{self} did not trigger within {timeout} seconds")

    def is_delaying(self, started_at: float) -> bool:
        """Return whether a delay that began at the monotonic time `started_at` is still in effect."""
        return not self.cancelled and (self.seconds is None or time.monotonic() - started_at < self.seconds)

    def matches(self, method: str, subject: str, user: User | None) -> bool:
        return (
            not self.cancelled
            and (self.times is None or self.hits < self.times)
            and self.method.upper() in ("*", method)
            and (self.user is None or (user is not None and self.user in (user, user.username)))
            and re.search(self.pattern, subject) is not None
        )


class Faults:
    """The registry of injected faults."""

    def __init__(self, tokens: dict[str, Token]):
        self._tokens = tokens
        self._faults: list[Fault] = []
        self._random = random.Random(0)
        self._lock = threading.Lock()

    def fail(
        self,
        method: str,
        path_regex: str,
        status: int = 500,
        times: int | None = 1,
        retry_after: int | None = None,
        *,
        user: User | str | None = None,
        message: Any = None,
    ) -> Fault:
        """Respond with the error `status` without executing the request."""
        fault = Fault("fail", path_regex, method, times, user, status=status, retry_after=retry_after, message=message)
        return self._add_fault(fault)

    def lose_reply(
        self,
        method: str,
        path_regex: str,
        times: int | None = 1,
        *,
        status: int | None = None,
        seconds: float | None = 0,
        user: User | str | None = None,
    ) -> Fault:
        """Execute the request, wait `seconds`, then close the connection or respond with `status` like a proxy."""
        return self._add_fault(Fault("lose_reply", path_regex, method, times, user, status=status, seconds=seconds))

    def hang(
        self,
        method: str,
        path_regex: str,
        seconds: float | None = None,
        times: int | None = 1,
        *,
        user: User | str | None = None,
    ) -> Fault:
        """Delay the request for `seconds` or until cancelled, then execute it if the client is still connected."""
        return self._add_fault(Fault("hang", path_regex, method, times, user, seconds=seconds))

    def before(
        self,
        method: str,
        path_regex: str,
        action: Callable[[], object],
        times: int | None = 1,
        *,
        user: User | str | None = None,
    ) -> Fault:
        """Call `action` immediately before the request is executed, to reproduce a race."""
        return self._add_fault(Fault("before", path_regex, method, times, user, action=action))

    def drop_hooks(self, times: int | None = 1, *, kind: str = "") -> Fault:
        """Discard deliveries whose `object_kind` matches `kind`."""
        return self._add_fault(Fault("drop", kind, times=times))

    def repeat_hooks(self, times: int | None = 1, *, kind: str = "") -> Fault:
        """Send deliveries twice with the same idempotency key."""
        return self._add_fault(Fault("repeat", kind, times=times))

    def reorder_hooks(self, times: int | None = 1, *, kind: str = "", seconds: float = 2) -> Fault:
        """Delay a delivery until the next one of the same hook is sent, or for at most `seconds`."""
        return self._add_fault(Fault("reorder", kind, times=times, seconds=seconds))

    def lag_head(self, seconds: float | None = None, times: int | None = 1, *, branch: str = "") -> Fault:
        """Keep a merge request at its previous head after a push, for `seconds` or until cancelled."""
        return self._add_fault(Fault("lag_head", branch, times=times, seconds=seconds))

    def lag_preparation(self, seconds: float | None = None, times: int | None = 1) -> Fault:
        """Keep a new merge request `preparing`, with no diff or `open` webhook, for `seconds` or until cancelled."""
        return self._add_fault(Fault("lag_preparation", times=times, seconds=seconds))

    def refuse_pushes(
        self,
        message: str = "Refused by a server hook",
        times: int | None = 1,
        *,
        branch: str = "",
        user: User | str | None = None,
    ) -> Fault:
        """Reject pushes, API commits and merges with `message`, like a pre-receive hook."""
        return self._add_fault(Fault("refuse_push", branch, times=times, user=user, message=message))

    def expire_token(self, token: User | str) -> None:
        self._tokens[token.token if isinstance(token, User) else token].expires_at = datetime(2000, 1, 1, tzinfo=UTC)

    def randomize(
        self,
        seed: int,
        *,
        user: User | str | None = None,
        fail: float = 0,
        rate_limit: float = 0,
        lose_reply: float = 0,
        hang: float = 0,
        drop_hooks: float = 0,
        repeat_hooks: float = 0,
        reorder_hooks: float = 0,
        lag_head: float = 0,
        seconds: float = 1,
    ) -> list[Fault]:
        """Inject faults with the given probabilities until `clear`. `user` restricts only the request faults."""
        self._random.seed(seed)
        faults = [
            *(Fault("fail", times=None, user=user, rate=fail / 3, status=status) for status in (500, 502, 503)),
            Fault("fail", times=None, user=user, rate=rate_limit, status=429, retry_after=1),
            Fault("lose_reply", times=None, user=user, rate=lose_reply, seconds=0),
            Fault("hang", times=None, user=user, rate=hang, seconds=seconds),
            Fault("drop", times=None, rate=drop_hooks),
            Fault("repeat", times=None, rate=repeat_hooks),
            Fault("reorder", times=None, rate=reorder_hooks, seconds=seconds),
            Fault("lag_head", times=None, rate=lag_head, seconds=seconds),
        ]
        return [self._add_fault(fault) for fault in faults if fault.rate]

    def clear(self) -> None:
        with self._lock:
            for fault in self._faults:
                fault.cancel()
            self._faults.clear()

    def select_fault(
        self, kinds: tuple[str, ...], subject: str, method: str = "*", user: User | None = None
    ) -> Fault | None:
        """Return the first fault of `kinds` that triggers for `subject`, and count the hit."""
        with self._lock:
            for fault in self._faults:
                if fault.kind in kinds and fault.matches(method, subject, user) and self._random.random() < fault.rate:
                    fault.hits += 1
                    fault.triggered.set()
                    return fault
        return None

    def _add_fault(self, fault: Fault) -> Fault:
        re.compile(fault.pattern)  # an invalid pattern raises here, not in a later request
        with self._lock:
            self._faults.append(fault)
        return fault

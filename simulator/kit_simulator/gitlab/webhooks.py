"""Delivers webhooks without retries, in order for each hook unless a fault reorders them."""

import base64
import hmac
import ipaddress
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property, partial
from typing import Any

import httpx
import orjson

from kit_simulator.gitlab.encoding import Json, encode_json, format_iso_date, format_legacy_date
from kit_simulator.gitlab.faults import HOOK_FAULT_KINDS, Fault
from kit_simulator.gitlab.model import Hook, Instance, Project

# Maps each trigger to its `X-Gitlab-Event` header.
EVENT_NAMES = frozendict(
    {
        "push_events": "Push Hook",
        "tag_push_events": "Tag Push Hook",
        "merge_requests_events": "Merge Request Hook",
        "issues_events": "Issue Hook",
        "confidential_issues_events": "Confidential Issue Hook",
        "note_events": "Note Hook",
        "confidential_note_events": "Confidential Note Hook",
        "pipeline_events": "Pipeline Hook",
        "job_events": "Job Hook",
        "emoji_events": "Emoji Hook",
    }
)
MAX_TOLERATED_FAILURE_COUNT = 3
PERMANENT_DISABLE_FAILURE_COUNT = 40
MAX_BODY_BYTES = 25 * 1024 * 1024
MAX_LOGGED_RESPONSE_LENGTH = 8 * 1024


@dataclass(eq=False)
class Delivery:
    """A webhook request and, once sent, its result. `key` is the idempotency key, which a resend keeps."""

    hook: Hook
    trigger: str
    body: bytes = field(repr=False)
    key: str = field(default_factory=lambda: str(uuid.uuid4()))
    id: int = 0
    url: str = ""
    created_at: datetime | None = None
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    status: int | None = None
    response: str = ""
    response_headers: dict[str, str] = field(default_factory=dict, repr=False)
    error: str | None = None
    duration_seconds: float = 0

    @property
    def event(self) -> str:
        return EVENT_NAMES[self.trigger]

    @property
    def payload(self) -> Any:
        return orjson.loads(self.body)

    @property
    def is_successful(self) -> bool:
        return self.status is not None and self.status < 400


def compute_signature(signing_token: str, key: str, timestamp: str, body: bytes) -> str:
    """Return the Standard Webhooks signature of `body`."""
    secret = base64.b64decode(signing_token.removeprefix("whsec_"))
    return "v1," + base64.b64encode(hmac.digest(secret, f"{key}.{timestamp}.".encode() + body, "sha256")).decode()


def is_local_url(url: str) -> bool:
    """Return whether `url` has a private address or a local host name. No DNS lookup is made."""
    host = httpx.URL(url).host
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".localhost", ".local", ".internal"))


def get_alert_status(hook: Hook) -> str:
    instance = hook.project.instance
    if instance.settings.auto_disable_hooks and hook.failure_count >= PERMANENT_DISABLE_FAILURE_COUNT:
        return "disabled"
    if instance.settings.auto_disable_hooks and hook.disabled_until and hook.disabled_until > instance.get_time():
        return "temporarily_disabled"
    return "executable"


class WebhookSender:
    def __init__(self, instance: Instance):
        self.instance = instance
        self.deliveries: list[Delivery] = []
        self.dropped_deliveries: list[Delivery] = []
        self._lock = threading.RLock()
        self._queues: dict[Hook, deque[Delivery]] = {}
        self._delayed: dict[Hook, list[tuple[Delivery, Fault]]] = {}

    @cached_property
    def _client(self) -> httpx.Client:
        return httpx.Client(trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))

    def dispatch_event(self, project: Project, trigger: str, build_payload: Callable[[], Json]) -> None:
        """Queue a delivery for each hook of `project` that enables `trigger`. The payload is built only if one does."""
        hooks = [hook for hook in project.hooks.values() if hook.options[trigger]]
        if not hooks:
            return
        payload = build_payload()
        for hook in hooks:
            delivery = Delivery(hook, trigger, self.encode_payload(payload))
            fault = self.instance.faults.select_fault(HOOK_FAULT_KINDS, payload["object_kind"])
            with self._lock:
                if fault is None:
                    self._enqueue_deliveries(hook, delivery)
                elif fault.kind == "repeat":
                    self._enqueue_deliveries(hook, delivery, delivery)
                elif fault.kind == "drop":
                    self.dropped_deliveries.append(delivery)
                else:
                    delay = Fault("reorder", seconds=fault.seconds)
                    self._delayed.setdefault(hook, []).append((delivery, delay))
                    self.instance.background.start_task(partial(self._release_delayed, hook, delay), delay)

    def encode_payload(self, payload: Json) -> bytes:
        return encode_json(
            payload, format_iso_date if self.instance.settings.date_form == "iso" else format_legacy_date
        )

    def send_delivery(self, delivery: Delivery) -> Delivery:
        """Send `delivery` synchronously, even if its hook is disabled, and return the logged attempt."""
        hook = delivery.hook
        instance = self.instance
        started_at = time.monotonic()
        attempt = Delivery(
            hook, delivery.trigger, delivery.body, delivery.key, url=hook.url, headers=self._build_headers(delivery)
        )
        if len(attempt.body) > MAX_BODY_BYTES:
            attempt.error = "Request body exceeds the size limit"
        elif is_local_url(hook.url) and not instance.settings.allow_local_webhooks:
            attempt.error = "URL is blocked: Requests to the local network are not allowed"
        else:
            try:
                response = self._client.post(
                    hook.url,
                    content=attempt.body,
                    headers=httpx.Headers(attempt.headers, encoding="utf-8"),
                    timeout=instance.settings.webhook_timeout,
                )
                attempt.status, attempt.response_headers = response.status_code, dict(response.headers)
                attempt.response = response.text[:MAX_LOGGED_RESPONSE_LENGTH]
            except httpx.HTTPError as error:
                attempt.error = str(error) or type(error).__name__
        with self._lock:
            attempt = replace(
                attempt,
                id=instance.allocate_id("delivery"),
                created_at=instance.get_time(),
                duration_seconds=time.monotonic() - started_at,
            )
            self._record_result(hook, attempt.is_successful)
            self.deliveries.append(attempt)
        return attempt

    def _record_result(self, hook: Hook, is_successful: bool) -> None:
        """Update the failure count of `hook`, and disable the hook with exponential backoff after repeated failures."""
        if is_successful:
            hook.failure_count, hook.disabled_until = 0, None
        elif self.instance.settings.auto_disable_hooks:
            hook.failure_count += 1
            if hook.failure_count > MAX_TOLERATED_FAILURE_COUNT:
                minutes = min(2 ** (hook.failure_count - MAX_TOLERATED_FAILURE_COUNT - 1), 24 * 60)
                hook.disabled_until = self.instance.get_time() + timedelta(minutes=minutes)

    def _release_delayed(self, hook: Hook, delay: Fault) -> None:
        with self._lock:
            if not delay.cancelled:
                self._enqueue_deliveries(hook)

    def _enqueue_deliveries(self, hook: Hook, *deliveries: Delivery) -> None:
        """Queue `deliveries`, followed by the delayed ones of `hook`. The caller holds `_lock`."""
        if hook not in self._queues:
            self._queues[hook] = deque()
            self.instance.background.start_task(partial(self._drain_queue, hook))
        self._queues[hook] += deliveries
        for delivery, delay in reversed(self._delayed.pop(hook, [])):
            self._queues[hook].append(delivery)
            delay.cancel()

    def _drain_queue(self, hook: Hook) -> None:
        while not self.instance.background.stop_event.is_set():
            with self._lock:
                if not self._queues[hook]:
                    del self._queues[hook]
                    return
                delivery = self._queues[hook].popleft()
            if get_alert_status(hook) == "executable":
                self.send_delivery(delivery)

    def _build_headers(self, delivery: Delivery) -> dict[str, str]:
        hook = delivery.hook
        settings = self.instance.settings
        headers = {
            "Content-Type": "application/json",
            "User-Agent": f"GitLab/{settings.version}",
            "X-Gitlab-Event": delivery.event,
            "X-Gitlab-Instance": self.instance.url,
            "X-Gitlab-Webhook-UUID": str(uuid.uuid4()),
            "X-Gitlab-Event-UUID": str(uuid.uuid4()),
        }
        if hook.token:
            headers["X-Gitlab-Token"] = hook.token.replace("\r", "").replace("\n", "")
        if settings.is_version_at_least(17, 4):
            headers["Idempotency-Key"] = delivery.key
        if settings.is_version_at_least(19, 0):
            # Receivers compare this with the system time, so it does not come from the simulator's clock.
            timestamp = str(int(time.time()))
            headers |= {"webhook-id": delivery.key, "webhook-timestamp": timestamp}
            if hook.signing_token:
                headers["webhook-signature"] = compute_signature(
                    hook.signing_token, delivery.key, timestamp, delivery.body
                )
        return headers

"""Authenticates a webhook request, parses its JSON body, and derives the id that deduplicates its delivery."""

import hashlib
import hmac
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import orjson
from standardwebhooks import Webhook, WebhookVerificationError
from starlette.requests import ClientDisconnect, Request

from kit_acceptor.settings import AcceptorSettings, split_secrets
from kit_core.store.db import sanitize_for_postgres

_MAX_DELIVERY_ID_LENGTH = 200


class WebhookRejectedError(Exception):
    """The request gets the HTTP error `status_code`. `outcome` labels it in the response and in the metrics."""

    def __init__(self, status_code: int, outcome: str, reason: str) -> None:
        super().__init__(reason)
        self.status_code = status_code
        self.outcome = outcome


class WebhookVerifier:
    def __init__(self, settings: AcceptorSettings) -> None:
        secrets = split_secrets(settings.webhook_secret)
        self._secret_digests = [hashlib.sha256(secret.encode()).digest() for secret in secrets]
        self._signature_verifiers = [Webhook(token) for token in split_secrets(settings.webhook_signing_token)]
        self._max_body_bytes = settings.webhook_max_bytes

    async def read_verified_body(self, request: Request, headers: dict[str, str]) -> bytes:
        """Return the body of `request`. Raises `WebhookRejectedError` if it is unauthenticated or too large.

        With a signing token configured, only a signature is accepted. The secret token is no fallback, because it is
        sent in plain text and would defeat the signature.
        """
        if not self._signature_verifiers:
            self._verify_secret_token(headers.get("x-gitlab-token", ""))
            return await self._read_body(request, headers)
        if "webhook-signature" not in headers:
            reason = "The delivery is not signed, and KIT_WEBHOOK_SIGNING_TOKEN is set"
            raise WebhookRejectedError(401, "unauthorized", reason)
        body = await self._read_body(request, headers)
        self._verify_signature(body, headers)
        return body

    def _verify_secret_token(self, token: str) -> None:
        # Digests have a fixed length, and `sum` does not short-circuit, so timing reveals nothing about a secret.
        token_digest = hashlib.sha256(token.encode("latin-1")).digest()
        if not sum(hmac.compare_digest(token_digest, digest) for digest in self._secret_digests):
            raise WebhookRejectedError(401, "unauthorized", "X-Gitlab-Token is missing or is not KIT_WEBHOOK_SECRET")

    def _verify_signature(self, body: bytes, headers: dict[str, str]) -> None:
        for verifier in self._signature_verifiers:
            try:
                verifier.verify(body, headers, json_parse=False)
            except WebhookVerificationError as error:
                last_error_message = str(error)
            else:
                return
        raise WebhookRejectedError(401, "unauthorized", f"The signature was refused: {last_error_message}")

    async def _read_body(self, request: Request, headers: Mapping[str, str]) -> bytes:
        if int(headers.get("content-length", 0)) > self._max_body_bytes:
            raise self._build_size_error()
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > self._max_body_bytes:
                    raise self._build_size_error()
        except ClientDisconnect:
            raise WebhookRejectedError(400, "invalid", "The client disconnected before the end of the body") from None
        return bytes(body)

    def _build_size_error(self) -> WebhookRejectedError:
        reason = f"The body is larger than {self._max_body_bytes} bytes (KIT_WEBHOOK_MAX_BYTES)"
        return WebhookRejectedError(413, "too_large", reason)


def parse_webhook_body(body: bytes) -> dict[str, Any]:
    """Return the JSON object in `body`, or raise `WebhookRejectedError`."""
    try:
        payload = _parse_json(body)
    except RecursionError:
        raise WebhookRejectedError(400, "invalid", "The body is nested too deeply") from None
    except ValueError:
        payload = None
    if not isinstance(payload, dict):
        raise WebhookRejectedError(400, "invalid", "The body is not a JSON object")
    return payload


def _parse_json(body: bytes) -> Any:
    """Parse `body`, sanitizing NUL characters and lone surrogates, which are valid in JSON but not in Postgres."""
    if b"\\u0000" not in body:
        with suppress(orjson.JSONDecodeError):  # orjson rejects lone surrogates.
            return orjson.loads(body)
    return sanitize_for_postgres(json.loads(body))


def get_delivery_id(headers: Mapping[str, str], body: bytes) -> str:
    """Return an id that stays the same when the delivery is resent. GitLab's two UUID headers do not."""
    header_id = headers.get("webhook-id") or headers.get("idempotency-key")
    if header_id and len(header_id) <= _MAX_DELIVERY_ID_LENGTH:
        return header_id
    return "sha256:" + hashlib.sha256(header_id.encode() if header_id else body).hexdigest()

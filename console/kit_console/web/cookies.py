"""Encrypted and authenticated cookies. They hold all session state, so any replica can serve any request."""

import base64
import hashlib
import json
import secrets
import time
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
from starlette.requests import Request
from starlette.responses import Response


class EncryptedCookies:
    def __init__(self, secret: str | None, console_url: str) -> None:
        """Derive the key from `secret`. If that is None, the key is random and lasts as long as the process."""
        key = hashlib.sha256((secret or secrets.token_urlsafe()).encode()).digest()
        self._fernet = Fernet(base64.urlsafe_b64encode(key))
        self._is_secure = console_url.startswith("https:")
        # All ports of a host share cookies, so the names include a digest of `console_url`. `__Host-` keeps sibling
        # domains, where GitLab Pages may serve any user's script, from setting them.
        url_digest = hashlib.sha256(console_url.encode()).hexdigest()[:8]
        self._name_prefix = f"{'__Host-' if self._is_secure else ''}kit-{url_digest}-"

    def set_cookie(self, response: Response, name: str, value: dict[str, Any], max_age_seconds: int) -> None:
        # The name and the expiry time are encrypted too, so a client can neither rename a cookie nor extend it.
        plaintext = json.dumps([name, time.time() + max_age_seconds, value])
        ciphertext = self._fernet.encrypt(plaintext.encode()).decode()
        response.set_cookie(
            self._name_prefix + name, ciphertext, max_age_seconds, secure=self._is_secure, httponly=True, samesite="lax"
        )

    def get_cookie(self, request: Request, name: str) -> dict[str, Any] | None:
        """Return the value of the cookie `name`, or None if it is missing, invalid or expired."""
        ciphertext = request.cookies.get(self._name_prefix + name, "")
        try:
            original_name, expiry_time, value = json.loads(self._fernet.decrypt(ciphertext))
        except InvalidToken, ValueError:
            return None
        return dict(value) if original_name == name and time.time() < expiry_time else None

    def delete_cookie(self, response: Response, name: str) -> None:
        response.delete_cookie(self._name_prefix + name, secure=self._is_secure, httponly=True)

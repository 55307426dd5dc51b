"""Redaction matches secrets and credentials, and leaves ordinary text unchanged. Every value here is fictitious."""

import base64
import json
import os
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit_core.settings import get_known_secrets
from kit_core.text.gitlab_text import sanitize_for_gitlab
from kit_core.text.markdown import escape_inline
from kit_core.text.redaction import redact_bytes, redact_credentials, redact_secrets
from kit_core.text.secrets import find_secrets

PASSWORD = "Rk4wN8xT2qLv"
TOKEN = "u7Gd2KpX9sWq4ZbN6yHc1VmT8rLf3JeA5xQo"
PRIVATE_KEY = f"-----BEGIN RSA PRIVATE KEY-----\n{TOKEN * 2}\n{TOKEN[::-1] * 2}\n-----END RSA PRIVATE KEY-----"
FRAGMENTS = ["password", "token", "=", ": ", '"', " ", "\n", "\\n", "://", "@", ":", "glpat-", "é", "\0", PASSWORD]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


def read_secrets(name, value):
    """Return the known secrets of a process whose only environment variable is `name`."""
    with patch.dict(os.environ, {name: value}, clear=True):
        return get_known_secrets()


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("GPG_KEY", "1A2B3C4D" * 5, f"ENV GPG_KEY={'1A2B3C4D' * 5}"),
        ("SIGNING_KEY_ID", "release-2026", "Tag release-2026"),
        ("KIT_BUDGET_JOB_TOKENS", "12500000", "limit = 12500000"),
        ("MAX_TOKEN", "10000000", "limit = 10000000"),
        ("GIT_CONFIG_KEY_0", "safe.directory", "git config safe.directory"),
        ("TOKEN_SERVICE_HOST", "10.0.12.34", "ping 10.0.12.34"),
        ("TOKEN_PORT_80_TCP", "tcp://10.0.12.34:80", "tcp://10.0.12.34:80"),
        ("OAUTH_TOKEN_URL", "https://example.com/oauth/token", "POST https://example.com/oauth/token"),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__, f"open {__file__}"),
        ("SECRET_STORE", "localhost", "http://localhost:8000"),
        ("POSTGRES_PASSWORD", "development", "NODE_ENV=development, in development."),
        ("POSTGRES_PASSWORD", "app_user", "create_app_user(app_users)"),
        ("POSTGRES_PASSWORD", "12345678", "0123456789abcdef, or 12345678"),
        ("API_TOKEN", f"{TOKEN},read-only", "A read-only file"),
        ("CLOUD_CREDENTIALS", json.dumps({"a": 1, "type": "service_account", "b": 2}), '"type": "service_account"'),
        ("KIT_DATABASE_URL", "postgresql://kit:kit@localhost/kit", "postgresql://kit:kit@localhost/kit"),
        ("REGISTRY_URL", "https://registry:4873/@scope", "https://registry:4873/@scope/name"),
        ("BROKEN_URL", "http://[oops", "http://[oops"),
        ("UNUSED", "", f"task-proj-{TOKEN} sk-proj-planning-and-review-board glrt-your-runner-token-here"),
    ],
)
def test_ordinary_text_is_not_an_operators_secret(name, value, text):
    secrets = read_secrets(name, value)
    assert redact_secrets(text, secrets) == text
    assert list(find_secrets(text.encode(), secrets)) == []


@pytest.mark.parametrize(
    ("name", "value", "template", "secret"),
    [
        ("ANTHROPIC_API_KEY", TOKEN, "prefix{}suffix", TOKEN),
        ("AWS_BEARER_TOKEN_BEDROCK", TOKEN, "{}", TOKEN),
        ("AWS_SECRET_ACCESS_KEY", f"/{TOKEN}", "{}", f"/{TOKEN}"),
        ("VAULT_SECRET_ID", TOKEN, "{}", TOKEN),
        ("GPG_KEY", PRIVATE_KEY, "{}", PRIVATE_KEY),
        ("PGPASSWORD", PASSWORD, "x{}x", PASSWORD),
        ("PGPASSWORD", "qzkxmwvt", "x{}x", "qzkxmwvt"),
        ("PGPASSWORD", "correct-horse-battery-staple", "x{}x", "correct-horse-battery-staple"),
        ("PGPASSWORD", "summer2026", r'"line\n{}"', "summer2026"),
        ("PGPASSWORD", "summer2026", "mysql -p{}", "summer2026"),
        ("PGPASSWORD", "development", "{{'PGPASSWORD': '{}'}}", "development"),
        ("KIT_DATABASE_URL", "postgresql://kit:development@db/kit", "postgresql://kit:{}@db/kit", "development"),
        ("KIT_DATABASE_URL", "postgresql://kit:x7Q@db/kit", "postgresql://{}/kit", "kit:x7Q@db"),
        ("KIT_DATABASE_URL", f"postgresql://db/kit?password={PASSWORD}&a=b", "{}", PASSWORD),
        ("KIT_DATABASE_URL", f"postgresql://kit:a%2F{PASSWORD}@db/kit", "{}", f"a/{PASSWORD}"),
        ("BROKEN_URL", f"http://user:{PASSWORD}@[oops", "{}", PASSWORD),
        ("https_proxy", f"user:p@{PASSWORD}@proxy:3128", "{}", f"p@{PASSWORD}"),
        ("KIT_WEBHOOK_SECRET", f"old-hook-secret, {TOKEN}", "{}", "old-hook-secret"),
        ("API_KEY", f"{PASSWORD},{TOKEN}", "{}", PASSWORD),
        ("CLOUD_CREDENTIALS", json.dumps({"private_key": PRIVATE_KEY}), "{}", PRIVATE_KEY),
    ],
)
def test_an_operators_secret_is_redacted_and_detected(name, value, template, secret):
    secrets = read_secrets(name, value)
    text = template.format(secret)
    expected = template.format("[redacted]")
    assert redact_secrets(text, secrets) == expected
    assert secret in find_secrets(b"\xff" + text.encode(), secrets)
    assert redact_bytes(b"\0\xff" + text.encode(), secrets) == b"\0\xff" + expected.encode()


def test_a_secret_is_redacted_after_markdown_escaping():
    assert sanitize_for_gitlab(escape_inline(f"a_{PASSWORD}"), [f"a_{PASSWORD}"]) == "[redacted]"


@pytest.mark.parametrize(
    ("template", "credential"),
    [
        ('password = "{}"', "swordfish"),
        ("DB_PASSWORD={}", "swordfish"),
        ("The password is {}.", "hunter42"),
        ("**Password:** {}", "Summer2026!"),
        ("run --password {} now", "Summer2026!"),
        (r'{{"log": "password = \"{}\"\nnext"}}', PASSWORD),
        ("Server=db;Password={};Encrypt=true", PASSWORD),
        ("postgresql://shop:{}@db.example.com/shop", f"p@{PASSWORD}"),
        ("redis://:{}@cache", PASSWORD),
        ("curl -u bob:{} https://example.com", PASSWORD),
        ("mysql -u root -p{} shop", PASSWORD),
        ("docker login -u bob -p {}", PASSWORD),
        ("Authorization: Bearer {}", TOKEN),
        ("https://example.com/?access_token={}&page=2", TOKEN),
        ("https://hooks.slack.com/services/{}", f"T04KX7QW2MB/B07RD3ZP9LC/{TOKEN[:24]}"),
        ("Déjà vu: {}, again", f"ghp_{TOKEN}"),
        ("I tried **{}**.", f"sk_live_{TOKEN[:24]}"),
        ("I tried {}.", f"glpat-{TOKEN[:20]}"),
        ("```\n{}\n```", PRIVATE_KEY),
    ],
)
def test_a_pasted_credential_is_redacted(template, credential):
    expected = template.format("[redacted]")
    assert sanitize_for_gitlab(template.format(credential), ()) == expected
    assert sanitize_for_gitlab(expected, ()) == expected


@pytest.mark.parametrize(
    "text",
    [
        "The password is required, and the token is base64-encoded.",
        "password: str = Field(min_length=12)",
        'password = os.environ["DB_PASSWORD_2"]',
        "connect(password=settings.db2.password, token=next_token_v2)",
        "password: ${DB_PASSWORD}",
        "password: {{ vault_password_1 }}",
        'PASSWORD = "password"',
        'api_key = "YOUR_API_KEY_HERE"',
        "postgresql://user:password@localhost:5432/shop and postgresql://postgres:postgres@db",
        "https://gitlab-ci-token:${CI_JOB_TOKEN}@gitlab.example.com/a.git",
        "curl -u user:$PASSWORD https://example.com:8443/@scope",
        "Authorization: Bearer <token>",
        "Remove the secret 3f2a9c41d07be6583f2a9c41d07be6583f2a9c41 added",
        "Pass --exclude=libXv2.la, and bypass=level10",
        "A key starts with -----BEGIN PRIVATE KEY----- and has a number of lines in base64 below that header. "
        "It ends with -----END PRIVATE KEY-----.",
    ],
)
def test_ordinary_text_is_not_a_credential(text):
    assert sanitize_for_gitlab(text, ()) == text


@pytest.mark.parametrize("offset", [32_700, 49_100])
def test_a_private_key_across_a_window_boundary_is_redacted(offset):
    assert redact_credentials("é" * offset + f"\n{PRIVATE_KEY}\n", ()) == "é" * offset + "\n[redacted]\n"


@settings(derandomize=True, max_examples=300, deadline=None)
@given(TEXTS)
def test_redaction_is_idempotent(text):
    redacted = redact_credentials(text, ())
    assert redact_credentials(redacted, ()) == redacted


@settings(derandomize=True, max_examples=300, deadline=None)
@given(TEXTS)
def test_no_variable_yields_a_secret_shorter_than_8_characters(text):
    assert all(len(secret) >= 8 for secret in read_secrets("A_TOKEN_URL", text.replace("\0", "")))


@pytest.mark.parametrize("prefix", ["", "oauth2:", "user:"])
@pytest.mark.parametrize("suffix", ["", "\n", ":x"])
def test_secret_is_found_in_base64_at_every_alignment(prefix, suffix):
    secret = "Zq7vK2mX9pL4tR8wB3nY"
    encoded = base64.b64encode(f"{prefix}{secret}{suffix}".encode()).decode()
    assert list(find_secrets(f"Authorization: Basic {encoded}".encode(), [secret])) == [secret]
    assert encoded[12:20] not in redact_secrets(f"Authorization: Basic {encoded}", [secret])


def test_secret_is_redacted_after_inline_escaping():
    secret = "https://hooks.example/Zq7v_K2mX9pL4"
    assert "K2mX9pL4" not in redact_secrets(escape_inline(f"See {secret}"), [secret])

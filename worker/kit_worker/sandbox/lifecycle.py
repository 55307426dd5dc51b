"""Starts a sandbox on any backend, and sets up its environment, proxy, package registries and disk monitor."""

import os
import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache
from pathlib import Path

from kit_core.disk import translate_full_disk
from kit_core.errors import DiskFullError
from kit_worker.async_tasks import run_in_background
from kit_worker.sandbox.egress_proxy import EgressProxy, build_proxy_environment
from kit_worker.sandbox.interface import HOME_DIRECTORY, SandboxBackend, SandboxError, SandboxSpec
from kit_worker.sandbox.multiplexer import ChannelMultiplexer
from kit_worker.sandbox.registries import expose_registries
from kit_worker.sandbox.remote import RemoteSandbox
from kit_worker.sandbox.settings import SandboxSettings

_BASE_ENVIRONMENT = frozendict(
    {
        "HOME": HOME_DIRECTORY,
        "LANG": "C.UTF-8",
        "TERM": "dumb",
        "CI": "true",  # disables test runners' watch mode and prompts
        "PAGER": "cat",
        "GIT_EDITOR": "true",
        "GIT_TERMINAL_PROMPT": "0",
        "PIP_BREAK_SYSTEM_PACKAGES": "1",  # the root file system is read-only, so pip installs under HOME
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "NPM_CONFIG_PREFIX": f"{HOME_DIRECTORY}/.local",
        "NPM_CONFIG_UPDATE_NOTIFIER": "false",
    }
)
_CA_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "NIX_SSL_CERT_FILE",
)
_CERTIFICATE_REGEX = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----")


@cache
def _read_certificates(path: str) -> bytes:
    """Return the certificates in the PEM file `path` without any private key, or nothing if it is unreadable."""
    try:
        content = Path(path).read_bytes()
    except OSError:
        return b""
    return b"".join(certificate + b"\n" for certificate in _CERTIFICATE_REGEX.findall(content))


async def _install_ca_bundles(sandbox: RemoteSandbox) -> None:
    """Copy the CA bundles that the worker's environment names into `sandbox`, and set the same variables there.

    If the operator's network intercepts TLS, commands must trust the same authorities as the worker.
    """
    guest_paths: dict[str, str] = {}
    for variable in _CA_BUNDLE_VARIABLES:
        host_path = os.environ.get(variable)
        if not host_path or not (certificates := _read_certificates(host_path)):
            continue
        if host_path not in guest_paths:
            guest_paths[host_path] = f"/tmp/.kit/authorities-{len(guest_paths)}.pem"
            try:
                await sandbox.write_file(guest_paths[host_path], certificates)
            except OSError as error:
                if isinstance(full_disk_error := translate_full_disk(error), DiskFullError):
                    raise full_disk_error from None
                raise SandboxError(f"The sandbox cannot write to its /tmp: {error.strerror}") from None
        sandbox.env[variable] = guest_paths[host_path]


@asynccontextmanager
async def start_sandbox(
    backend: SandboxBackend, volume_name: str, spec: SandboxSpec, settings: SandboxSettings, project: str | None = None
) -> AsyncIterator[RemoteSandbox]:
    """Start a sandbox on the volume `volume_name`. Exiting terminates all of its processes and connections.

    `project` is the GitLab project's full path, which selects the private registries that the sandbox can use.
    """
    async with AsyncExitStack() as stack:
        stream = await stack.enter_async_context(backend.open_stream(volume_name, spec))
        multiplexer = ChannelMultiplexer(stream, settings.sandbox_silence_seconds)
        stack.callback(multiplexer.abort_stream, "its job has ended")
        await stack.enter_async_context(run_in_background(multiplexer.read_frames(), multiplexer.send_pings()))

        sandbox = RemoteSandbox(
            multiplexer, memory_mb=settings.get_memory_limit_mb(spec), max_process_count=settings.sandbox_processes
        )
        await sandbox.perform_handshake(settings.sandbox_silence_seconds)
        sandbox.env.update(_BASE_ENVIRONMENT)

        proxy = EgressProxy(settings.build_egress_policy(), sandbox.record_egress_denial)
        proxy_port = await stack.enter_async_context(sandbox.expose_port(proxy))
        sandbox.env.update(build_proxy_environment(proxy_port))
        for variable in ("GRADLE_OPTS", "MAVEN_OPTS"):
            # Java ignores HOME and reads the home directory from the image's /etc/passwd.
            sandbox.env[variable] += f" -Duser.home={HOME_DIRECTORY}"
        await _install_ca_bundles(sandbox)

        registries = {
            name: registry for name, registry in settings.registries.items() if registry.is_available_to(project)
        }
        if registries:
            sandbox.env.update(await stack.enter_async_context(expose_registries(sandbox, registries)))

        await stack.enter_async_context(sandbox.watch_disk(settings.get_disk_limit_mb()))
        yield sandbox

"""A client for the sandbox namespace. It uses the official library's transport, and represents objects as plain JSON.

An unreachable or overloaded API server raises TransientError. A rejected request raises SandboxError with the server's
message.
"""

# mypy: allow-untyped-calls
# The library's config loaders and its WebSocket client have no type annotations.

import json
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration
from kubernetes.aio.stream import WsApiClient

from kit_core.errors import TransientError
from kit_worker.sandbox.interface import SandboxError

type KubernetesObject = dict[str, Any]

POD_RESOURCE = "pods"
VOLUME_CLAIM_RESOURCE = "persistentvolumeclaims"
_REQUEST_TIMEOUT_SECONDS = 30
_PING_INTERVAL_SECONDS = 60  # Pings also keep a load balancer from closing an idle exec stream.


class ObjectChangedError(Exception):
    """Another client created, modified or deleted the object first."""


@contextmanager
def _translate_connection_errors() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, TimeoutError) as error:
        raise TransientError(f"The Kubernetes API does not answer: {error or type(error).__name__}") from error


def _build_api_error(status_code: int, message: str) -> Exception:
    if status_code == 429 or status_code >= 500:
        return TransientError(f"The Kubernetes API answered {status_code}: {message}")
    return SandboxError(f"Kubernetes refused: {message}")


def _build_preconditions(observed: KubernetesObject, should_match_version: bool) -> dict[str, str]:
    """Return the metadata that restricts a write to the object `observed`, and optionally to its version."""
    keys = ("uid", "resourceVersion") if should_match_version else ("uid",)
    return {key: observed["metadata"][key] for key in keys}


class NamespaceClient:
    """Reads and writes core v1 objects in the namespace `name`. A `resource` is a plural such as `POD_RESOURCE`."""

    def __init__(self, name: str, client: ApiClient) -> None:
        self.name = name
        self._client = client

    async def get_object(self, resource: str, name: str) -> KubernetesObject | None:
        try:
            return await self._send_request("GET", f"{resource}/{name}")
        except ObjectChangedError:
            return None

    async def list_objects(self, resource: str, **query: str) -> list[KubernetesObject]:
        response = await self._send_request("GET", resource, query=list(query.items()))
        return list(response["items"])

    async def create_object(self, resource: str, manifest: KubernetesObject) -> KubernetesObject:
        """Create and return the object `manifest`. Raises ObjectChangedError if its name exists."""
        return await self._send_request("POST", resource, manifest)

    async def annotate_object(
        self,
        resource: str,
        observed: KubernetesObject,
        annotations: dict[str, str | None],
        *,
        should_match_version: bool = False,
    ) -> KubernetesObject:
        """Merge `annotations` into the object `observed`, and return the result. A None value removes an annotation.

        Raises ObjectChangedError if the object was deleted or replaced, or with `should_match_version` modified.
        """
        metadata = _build_preconditions(observed, should_match_version) | {"annotations": annotations}
        return await self._send_request("PATCH", f"{resource}/{observed['metadata']['name']}", {"metadata": metadata})

    async def delete_object(
        self, resource: str, observed: KubernetesObject, *, should_match_version: bool = False
    ) -> None:
        """Delete the object `observed`. Do nothing if it was replaced, or with `should_match_version` modified."""
        options = {"preconditions": _build_preconditions(observed, should_match_version)}
        with suppress(ObjectChangedError):
            await self._send_request("DELETE", f"{resource}/{observed['metadata']['name']}", options)

    @asynccontextmanager
    async def execute_command(
        self, pod_name: str, command: Sequence[str]
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        """Exec `command` in the pod `pod_name`, and yield the WebSocket that carries its standard streams."""
        query = [(stream_name, "true") for stream_name in ("stdin", "stdout", "stderr")]
        query += [("command", argument) for argument in command]
        async with WsApiClient(self._client.configuration, heartbeat=_PING_INTERVAL_SECONDS) as client:
            # Version 5 of the protocol is the first that can close stdin alone.
            headers = {"sec-websocket-protocol": "v5.channel.k8s.io"}
            path = f"{POD_RESOURCE}/{pod_name}/exec"
            _, url, headers, _, _ = await self._serialize_request("GET", path, headers, None, query)
            with _translate_connection_errors():
                try:
                    handshake = await client.request("GET", url, headers=headers, _preload_content=False)
                    websocket = await handshake
                except aiohttp.WSServerHandshakeError as error:
                    raise _build_api_error(error.status, f"exec in pod {pod_name} (HTTP {error.status})") from None
            async with websocket:
                yield websocket

    async def _serialize_request(
        self,
        method: str,
        path: str,
        headers: dict[str, str],
        body: KubernetesObject | None,
        query: Sequence[tuple[str, str]],
    ) -> Any:
        """Return the library's (method, URL, headers, body, form) for `path` in this namespace, with credentials."""
        return await self._client.param_serialize(
            method,
            f"/api/v1/namespaces/{self.name}/{path}",
            query_params=list(query),
            header_params=headers,
            body=body,
            auth_settings=["BearerToken"],
        )

    async def _send_request(
        self, method: str, path: str, body: KubernetesObject | None = None, query: Sequence[tuple[str, str]] = ()
    ) -> KubernetesObject:
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        with _translate_connection_errors():
            _, url, headers, body, _ = await self._serialize_request(method, path, headers, body, query)
            response = await self._client.call_api(
                method, url, headers, body, _request_timeout=_REQUEST_TIMEOUT_SECONDS
            )
            text = (await response.read()).decode(errors="replace")
        if response.status < 300:
            return dict(json.loads(text))
        is_missing = response.status == 404 and method != "POST"
        # The UID is immutable, so the server rejects a patch with another UID as invalid, not as a conflict.
        is_replaced = response.status == 422 and "metadata.uid" in text
        if is_missing or is_replaced or response.status == 409:
            raise ObjectChangedError
        with suppress(ValueError, KeyError):
            text = json.loads(text)["message"]
        raise _build_api_error(response.status, text[:1000])


@asynccontextmanager
async def connect_to_namespace(name: str) -> AsyncIterator[NamespaceClient]:
    """Yield a client for the namespace `name`, as the pod's service account or with KUBECONFIG's current context."""
    # HTTPS_PROXY is meant for GitLab and the models, never for traffic inside the cluster.
    configuration = Configuration(client_session_kwargs={"trust_env": False})
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
        else:
            await config.load_kube_config(
                os.environ.get("KUBECONFIG"), client_configuration=configuration, persist_config=False
            )
    except config.ConfigException as error:
        raise SandboxError(f"The worker has no access to Kubernetes: {error}") from None
    async with ApiClient(configuration) as client:
        yield NamespaceClient(name, client)

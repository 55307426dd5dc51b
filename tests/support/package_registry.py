"""A fake private package registry, and a wheel to serve from it."""

import base64
import io
import zipfile

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

REGISTRY_PASSWORD = "registry-password"
REGISTRY_BASIC_CREDENTIALS = base64.b64encode(f"reader:{REGISTRY_PASSWORD}".encode()).decode()
WHEEL_FILENAME = "inhouse-1.0-py3-none-any.whl"


def build_wheel():
    """Return a wheel with the module `inhouse`, which prints "installed" when it is imported."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("inhouse.py", "print('installed')")
        archive.writestr("inhouse-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: inhouse\nVersion: 1.0\n")
        archive.writestr("inhouse-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("inhouse-1.0.dist-info/RECORD", "")
    return content.getvalue()


class FakeRegistry:
    """An ASGI app that serves `pages` to requests whose Authorization header equals `required_authorization`."""

    def __init__(self, required_authorization=None):
        self.required_authorization = required_authorization
        self.pages = {}  # responses by path
        self.requests = []  # (raw path, Authorization header)

    async def __call__(self, scope, receive, send):
        authorization = Request(scope).headers.get("authorization")
        self.requests.append((scope["raw_path"].decode(), authorization))
        if authorization == self.required_authorization:
            # Like some real error pages, the 404 quotes the credentials.
            response = self.pages.get(scope["path"], PlainTextResponse(f"Not found for {authorization}", 404))
        else:
            response = Response(status_code=401)
        await response(scope, receive, send)

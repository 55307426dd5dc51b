"""Serves an ASGI application from a background thread."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp


@contextmanager
def serve_in_thread(
    app: ASGIApp, host: str = "127.0.0.1", port: int = 0, *, certificate: Path | None = None
) -> Iterator[str]:
    """Serve `app` and yield its base URL. The server accepts connections on entry and has stopped on exit.

    `port` 0 selects a free port, and a port in use raises OSError. `certificate` is a PEM file with the private key and
    the certificate, and enables TLS.
    """
    is_ipv6 = ":" in host
    with socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET) as listener:
        # Accepted sockets inherit this. Without it, a reply written in two parts waits 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = f"[{host}]" if is_ipv6 else host
        url = f"{'https' if certificate else 'http'}://{address}:{listener.getsockname()[1]}"
        # The long keep-alive stops a pooled connection from closing just as a client reuses it.
        config = uvicorn.Config(
            app,
            ssl_certfile=certificate,
            log_config=None,
            access_log=False,
            ws="none",
            timeout_keep_alive=600,
            timeout_graceful_shutdown=2,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), name=f"server {url}", daemon=True)
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise RuntimeError(f"The server for {url} stopped while starting")
                time.sleep(0.005)
            yield url
        finally:
            server.should_exit = True
            thread.join()

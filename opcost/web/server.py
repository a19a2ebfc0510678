"""Serve the page on this machine alone."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import tempfile
from pathlib import Path

import uvicorn

from opcost.errors import InputError
from opcost.web.app import create_app

_LOOPBACK = "127.0.0.1"


def serve(port: int, predictor: str | None) -> None:
    """Until Ctrl-C. Uploads go to a folder that is deleted then."""
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0).lower()
        raise InputError(f"port {port} cannot be used ({cause}). Choose another with --port.") from error
    # Else each reply's body waits 40 ms for the headers' acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    folder = None if predictor in (None, "default") else str(Path(str(predictor)).resolve())
    # uvicorn passes a signal on once it has shut down, and this one would skip the folder's removal.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with listener, tempfile.TemporaryDirectory(prefix="opcost-") as uploads, contextlib.chdir(uploads):
        server = uvicorn.Server(uvicorn.Config(create_app(folder), log_level="warning", timeout_graceful_shutdown=2))
        print(f"opcost is at http://{_LOOPBACK}:{listener.getsockname()[1]}/ until you press Ctrl-C.", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.run([listener])

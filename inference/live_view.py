"""A web server that shows the overlay of a live source, as a Motion JPEG stream."""

import logging
import secrets
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av

from ..core.errors import UserError
from ..sources.io.images import encode_jpeg
from ..sources.video.color_conversion import to_rgb

logger = logging.getLogger(__name__)

LOOPBACK_HOST = "127.0.0.1"
PAGE = b"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>lapsight: live overlay</title>
<body style="margin: 0; background: #000; color: #bbb; font: 13px system-ui, sans-serif">
<img src="stream" alt="Waiting for the first frame"
  style="display: block; width: 100%; height: calc(100vh - 24px); object-fit: contain">
<div style="padding: 3px 8px">Research software, not a medical device.</div>
"""
_PART_HEADER = b"--frame\r\nContent-Type: image/jpeg\r\n\r\n"


class LiveView(ThreadingHTTPServer):
    """A server of the latest frame. A slow client skips frames, and never delays prediction.

    Its URL has a random path, so that no other user of the machine or web page can guess it.
    """

    def __init__(self, host: str, port: int) -> None:
        super().__init__((host, port), _RequestHandler)
        self.page_path = f"/{secrets.token_urlsafe(12)}/"
        self.url = f"http://{host}:{self.server_port}{self.page_path}"
        self._condition = threading.Condition()
        self._frame: av.VideoFrame | None = None
        self._has_ended = False

    def publish_frame(self, frame: av.VideoFrame) -> None:
        with self._condition:
            self._frame = frame
            self._condition.notify_all()

    def end_stream(self) -> None:
        with self._condition:
            self._has_ended = True
            self._condition.notify_all()

    def iter_jpeg_frames(self) -> Iterator[bytes]:
        """Yield the latest frame whenever it is new, until the stream ends."""
        frame = None
        while True:
            with self._condition:
                while self._frame is frame and not self._has_ended:
                    self._condition.wait()
                if self._has_ended or (frame := self._frame) is None:
                    return
            yield encode_jpeg(to_rgb(frame))


class _RequestHandler(BaseHTTPRequestHandler):
    server: LiveView

    def _start_response(self, content_type: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", content_type)
        self.send_header("Cache-Control", "no-store")
        self.end_headers()

    def do_GET(self) -> None:
        if self.path == self.server.page_path:
            self._start_response("text/html")
            self.wfile.write(PAGE)
        elif self.path == f"{self.server.page_path}stream":
            self._start_response("multipart/x-mixed-replace; boundary=frame")
            with suppress(ConnectionError):
                # A browser shows a part when the next one starts.
                self.wfile.write(_PART_HEADER)
                for jpeg in self.server.iter_jpeg_frames():
                    self.wfile.write(jpeg + b"\r\n" + _PART_HEADER)
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, as the path is a secret."""


@contextmanager
def serve_live_view(address: str) -> Generator[LiveView]:
    """Serve in a thread at `address`, which is `PORT` on loopback, or `HOST:PORT`."""
    host, _, port = address.rpartition(":")
    try:
        view = LiveView(host or LOOPBACK_HOST, int(port))
    except (OSError, ValueError, OverflowError) as error:
        raise UserError(
            f"--serve {address}: cannot listen there ({error}). Give a free PORT, or HOST:PORT.",
            key="--serve",
        ) from None
    with view:
        threading.Thread(target=view.serve_forever, daemon=True).start()
        logger.info(f"The live overlay is at {view.url}")
        try:
            yield view
        finally:
            view.end_stream()
            view.shutdown()

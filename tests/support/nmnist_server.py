"""A loopback server that mocks the N-MNIST host and serves small synthetic archives."""

import hashlib
import io
import threading
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np

from hybridc.data.datasets.builtin.shapes import SHAPES, simulate_moving_shape
from support.event_files import encode_nmnist


def build_archive(directory_name, per_class):
    """Return the bytes of a zip file in N-MNIST's layout, with one moving shape for each digit."""
    rng = np.random.default_rng(len(directory_name))
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for digit, shape in enumerate(SHAPES):
            for index in range(per_class):
                events = simulate_moving_shape(shape, (34, 34), 300_000, rng)
                archive.writestr(f"{directory_name}/{digit}/{digit}{index:04}.bin", encode_nmnist(events))
    return content.getvalue()


@dataclass
class ServerState:
    files: dict
    """The content for each URL path."""
    environment: dict = field(default_factory=dict)
    """Environment variables that select this server and a temporary cache directory."""
    requests: list = field(default_factory=list)
    missing_byte_count: int = 0
    """Added to Content-Length but not sent, to simulate a dropped connection."""


@contextmanager
def serve_nmnist(tmp_path, per_class=4):
    """Run the server in a thread, and yield its `ServerState`. `per_class` is the training sample count per digit."""
    files = {
        "/train.zip": build_archive("Train", per_class),
        "/test.zip": build_archive("Test", max(per_class // 4, 1)),
    }
    state = ServerState(files)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            if self.path not in state.files:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(state.files[self.path]) + state.missing_byte_count))
            self.end_headers()
            return self.wfile.write(state.files[self.path])

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        state.environment = {
            "HYBRIDC_CACHE": str(tmp_path / "cache"),
            "HYBRIDC_NMNIST_MIRROR": f"http://127.0.0.1:{server.server_port}",
            "HYBRIDC_NMNIST_TRAIN_MD5": hashlib.md5(state.files["/train.zip"]).hexdigest(),
            "HYBRIDC_NMNIST_TEST_MD5": hashlib.md5(state.files["/test.zip"]).hexdigest(),
            "no_proxy": "127.0.0.1",
        }
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield state
        finally:
            server.shutdown()
            thread.join()

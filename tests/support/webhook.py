"""What stands for a Slack webhook."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from local_slice import wait_for

SECRET = "T0/B0/s3cr3t-path"


class Webhook(ThreadingHTTPServer):
    """It answers with each of `statuses` once, and then takes all."""

    def __init__(self):
        self.posts, self.statuses = [], []
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/services/{SECRET}"
        threading.Thread(target=self.serve_forever, args=[0.05]).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def texts(self, event):
        return [post["text"] for post in self.posts if post["event"] == event]

    def text(self, event):
        """Waits for it."""
        return wait_for(lambda: self.texts(event), f"a notification of {event}")[-1]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        post = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_slacks = self.path.endswith(SECRET) and self.headers["Content-Type"] == "application/json" and post["text"]
        status = self.server.statuses.pop(0) if self.server.statuses else 200 if is_slacks else 400
        self.server.posts += [post] * (status == 200)
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass

"""Cloud Storage's JSON API, as far as saves use it: resumable uploads, ranges, paged lists and deletion."""

import base64
import json
import re
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

BUCKET = "lab"
# A page may have fewer results than were asked for.
PAGE = 2
QUANTUM = 256 << 10


class FakeStorage(ThreadingHTTPServer):
    def __init__(self):
        # `failing` are the statuses of the next pieces that are uploaded.
        self.objects, self.uploads, self.failing = {}, {}, []
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.05]).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, *request):
        if not isinstance(sys.exc_info()[1], ConnectionError):  # A host was killed.
            super().handle_error(*request)

    def describe(self, name):
        data = self.objects[name]
        checksum = base64.b64encode(google_crc32c.Checksum(data).digest()).decode()
        return {"name": name, "bucket": BUCKET, "size": str(len(data)), "generation": "1", "crc32c": checksum}

    def page(self, prefix="", delimiter="/", pageToken="0", **_):
        below = (
            name.removeprefix(prefix).partition(delimiter) for name in list(self.objects) if name.startswith(prefix)
        )
        names, start = sorted({prefix + head + end for head, end, _ in below}), int(pageToken)
        shown, more = names[start : start + PAGE], {"nextPageToken": str(start + PAGE)} if names[start + PAGE :] else {}
        items = [self.describe(name) for name in shown if name in self.objects]
        return {"items": items, "prefixes": [name for name in shown if name.endswith(delimiter)], **more}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def reply(self, status, body=b"", **headers):
        if status >= 400:
            body = {"error": {"code": status, "message": self.responses[status][0]}}
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data)

    def answer(self):
        store, (_, _, path, query, _) = self.server, urlsplit(self.path)
        query, body = dict(parse_qsl(query)), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        found = re.fullmatch(rf"(?:/upload|/download)?/storage/v1/b/{BUCKET}/o/?(.*)", path)
        name = found and unquote(found[1])
        if found and "upload_id" in query:
            self.take_piece(query["upload_id"], body)
        elif found and self.command == "POST" and query["uploadType"] == "resumable":
            store.uploads[upload := uuid.uuid4().hex] = (json.loads(body)["name"], bytearray(), query)
            self.reply(200, Location=f"{store.url}{path}?uploadType=resumable&upload_id={upload}")
        elif found and not name:
            self.reply(200, store.page(**query))
        elif name not in store.objects:
            self.reply(404)
        elif self.command == "DELETE":
            store.objects.pop(name, None)
            self.reply(204)
        elif query.get("alt") == "media":
            data, (first, last) = store.objects[name], re.findall(r"bytes=(\d+)-(\d*)", self.headers["Range"])[0]
            part = data[int(first) : int(last or len(data)) + 1]
            self.reply(
                206 if part else 416, part, Content_Range=f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"
            )
        else:
            self.reply(200, store.describe(name))

    def take_piece(self, upload, piece):
        store = self.server
        name, data, query = store.uploads[upload]
        if self.command == "DELETE":
            return self.reply(204)
        first, total = re.fullmatch(r"bytes (\d+|\*)\S*/(\S+)", self.headers["Content-Range"]).groups()
        if store.failing:
            return self.reply(store.failing.pop())
        if first not in ("*", str(len(data))) or (total == "*" and len(piece) % QUANTUM):
            return self.reply(400)
        data += piece
        if total != str(len(data)):
            return self.reply(308, Range=f"bytes=0-{len(data) - 1}")
        if query.get("ifGenerationMatch") == "0" and name in store.objects:
            return self.reply(412)
        store.objects[name] = bytes(data)
        return self.reply(200, store.describe(name))

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass

"""A TCP proxy on loopback that can be cut, silenced and slowed."""

import contextlib
import json
import socket
import threading
import time

from local_slice import wait_for


class FlakyLink:
    """Stands before the controller of a connection file. `file` is a copy of that file that leads through it."""

    def __init__(self, original, file):
        fields = json.loads(original.read_text())
        self._target = ("127.0.0.1", fields["registration"])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._refusing = self._silent = self._drops_replies = False
        self.bytes_per_second = None
        self._passed = 0
        self.file = file
        file.write_text(json.dumps({**fields, "registration": self._listener.getsockname()[1]}))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            try:
                near, _ = self._listener.accept()
            except OSError:
                return
            try:
                if self._refusing:
                    raise ConnectionRefusedError
                far = socket.create_connection(self._target)
            except OSError:
                near.close()
                continue
            self._sockets += [near, far]
            for ends in (near, far, False), (far, near, True):
                threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink, is_reply):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 14):
                if not (self._silent or (is_reply and self._drops_replies)):
                    sink.sendall(data)
                    self._passed += len(data)
                if self.bytes_per_second:
                    time.sleep(len(data) / self.bytes_per_second)
        if not self._silent:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

    def wait_for_traffic(self, size):
        enough = self._passed + size
        wait_for(lambda: self._passed >= enough, "traffic")

    def reset(self):
        """Ends the connections that there are, with whatever is on its way."""
        sockets, self._sockets = self._sockets, []
        for end in sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def cut(self):
        """Both ends learn of it at once, and can't connect again."""
        self._refusing = True
        self.reset()

    def silence(self):
        """Neither end is told: all that they send vanishes."""
        self._silent = self._refusing = True

    def drop_replies(self):
        self._drops_replies = True

    def mend(self):
        self.cut()
        self._refusing = self._silent = self._drops_replies = False

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.cut()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

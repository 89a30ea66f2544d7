"""Somebody on the path between a client and the controller, who has no key."""

import contextlib
import json
import socket
import threading

import pytest
import zmq
from guarded import MIB, Peer
from local_slice import wait_for

import tpukernel

# The preface, and the first message of the handshake with its length.
OPENING = 8 + 2 + 48


class Middle:
    """Passes connections on, and records what clients send. `change(offset, data)` may alter that on the first."""

    def __init__(self, target, file, change):
        self.file, self.sent, self._port, self._change = file, [], target.port("registration"), change
        self._listener, self._sockets = socket.create_server(("127.0.0.1", 0)), []
        file.write_text(json.dumps({**target.files["client"], "registration": self._listener.getsockname()[1]}))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [near, far]
                self.sent.append(bytearray())
                for ends in (near, far, self.sent[-1]), (far, near, bytearray()):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink, record):
        with contextlib.suppress(OSError):
            while data := source.recv(MIB):
                sink.sendall(self._change(len(record), data) if record is self.sent[0] else data)
                record += data
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        for end in self._listener, *self._sockets:
            end.close()


@contextlib.contextmanager
def connected(target, folder, change=lambda offset, data: data):
    middle = Middle(target, folder / "client.json", change)
    with contextlib.closing(middle), tpukernel.connect(connection_file=middle.file) as hosts:
        yield middle, hosts


def test_a_changed_byte_of_a_push_ends_the_connection_and_the_push_goes_on_from_there(target, tmp_path):
    def flip(offset, data):
        at = 30 * MIB - offset
        return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] if 0 <= at < len(data) else data

    with connected(target, tmp_path, flip) as (middle, hosts):
        hosts.push({"data": bytes(40 * MIB)})
        hosts.run(f"assert data == bytes({40 * MIB})", quiet=True)
    first, second = middle.sent
    assert len(second) < 20 * MIB and bytes(32) not in first + second
    assert "changed on the way" in target.log()


def test_a_recorded_connection_runs_nothing_again(target, tmp_path):
    with connected(target, tmp_path) as (middle, hosts):
        hosts.run("runs = globals().get('runs', 0) + 1", quiet=True)
    (recording,) = middle.sent
    assert len(recording) > OPENING and b"runs" not in recording
    assert target.dial("registration").write(recording).is_refused()
    target.slice.run("assert runs == 1", quiet=True)


@pytest.mark.parametrize("answer", ["plain text", "an echo", "a recording"])
def test_a_client_says_nothing_more_to_what_lacks_the_key(target, tmp_path, answer):
    heard = []
    with connected(target, tmp_path) as (middle, hosts):
        hosts.status()
    recorded = target.dial("registration").write(middle.sent[0][:OPENING]).read(2 + 48)

    def pretend():
        with listener.accept()[0] as peer, contextlib.suppress(ConnectionResetError):
            heard.append(peer.recv(OPENING, socket.MSG_WAITALL))
            answers = {"plain text": b"\xff" + bytes(8) + b"\x7f\x03\x00NULL" + bytes(48), "an echo": heard[0][8:]}
            peer.sendall(answers.get(answer, recorded))
            heard.append(peer.recv(MIB))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        middle.file.write_text(json.dumps({**target.files["client"], "registration": listener.getsockname()[1]}))
        (thread := threading.Thread(target=pretend)).start()
        with pytest.raises(tpukernel.Error, match=r"does not speak tpukernel's encryption|refused the key"):
            tpukernel.connect(connection_file=middle.file).status()
        thread.join()
    assert len(b"".join(heard)) == OPENING


def test_a_file_that_has_lost_its_encryption_runs_nothing(target, tmp_path):
    fields = {name: value for name, value in target.files["client"].items() if name != "encryption"}
    (file := tmp_path / "client.json").write_text(json.dumps(fields))
    with pytest.raises(tpukernel.Error, match="lacks the `encryption` of its controller"):
        tpukernel.connect(connection_file=file).run("pass")


def test_a_peer_that_asks_for_curve_is_refused_by_name(target):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
        dealer.curve_serverkey, dealer.linger = zmq.curve_keypair()[0], 0
        dealer.connect(f"tcp://127.0.0.1:{target.port('registration')}")
        wait_for(lambda: "asks for CURVE" in target.log(), "the refusal")


def test_an_engine_gives_nothing_to_a_peer_without_the_key(target):
    port = int(target.slice.status()["hosts"][0]["relay"].rpartition(":")[2])
    for opening in b"tpukern1\0\x30" + bytes(range(48)), b"GET / HTTP/1.0\r\n\r\n", b"tpukern1\xff\xff":
        with (peer := Peer(port)).socket, contextlib.suppress(ConnectionResetError):
            assert peer.write(opening).socket.recv(100, socket.MSG_WAITALL) in (b"", b"\0\0")

"""Gives the fuzzers a start: well-formed inputs, and a dictionary of the protocol's names."""

import json
import re
import sys
from pathlib import Path

PROTOCOL = Path(__file__).resolve().parents[2] / "wire/protocol/src"
CONTENTS = [
    {"hello": {"version": 2, "client": "c"}},
    {"run": {"id": "a", "epoch": "e", "task": {"code": "1"}, "targets": "0-3", "view": {"notebook": {}}}},
    {"run": {"cell": 1, "task": {"call": {"name": "push", "arguments": [1]}}, "lead": 0, "input": False}},
    {"follow": {"cell": 1, "view": "events", "cursor": {"settled": 2}}},
    {"log": {"cell": 1, "position": {"segment": 1, "offset": 2}, "text": True}},
    {"report": {"cell": 1, "events": [{"stream": ["stdout", "x"]}, {"result": {"data": {}, "metadata": {}}}]}},
    {"report": {"cell": 1, "events": [{"done": {"error": {"ename": "E", "evalue": "", "traceback": [""]}}}]}},
    {"wanted": {"request": "a", "cell": 1, "offset": 0, "length": 9, "anew": True}},
    {"fetched": {"cell": 1, "bytes": 2, "failed": "10.0.0.1:2"}},
    {"accepted": {"cell": 1, "targets": "0-6,8-63"}},
    {"vitals": {"memory": 1, "jax": {"distributed": True}}},
    {"worker": {"incarnation": 1, "uuid": "u", "life": {"dead": "x"}, "fresh": True}},
    {"comm": {"msg_type": "comm_msg", "comm_id": "i", "content": {}, "metadata": {}}},
    {"uuid": "u", "id": 3, "status": "ok", "hb_period": 3000},
    {"interface": "tcp://127.0.0.1", "key": "k", "registration": 1, "broadcast": [2], "pack": "json"},
]
HEADER = {"msg_id": "m", "msg_type": "tpukernel_request", "session": "s"}
METADATA = {"call": 1, "stamp": {"ticket": 1, "count": 1}, "ack": 0, "seq": 1, "part_of": 0}


def frames(content):
    parts = [json.dumps(part, separators=(",", ":")).encode() for part in (HEADER, {}, METADATA, content)]
    return [b"<IDS|MSG>", b"0" * 64, *parts, b"buffer"]


def main(folder):
    ready = b"\x05READY\x0bSocket-Type\0\0\0\x03SUB\x08Identity\0\0\0\x01a"
    traffic = b"\x04\x07\x04PING\0\0" + b"\x04\x0a\x09SUBSCRIBE" + b"\x02" + (1).to_bytes(8, "big") + b"x"
    traffic += b"".join(bytes([1, len(frame)]) + frame for frame in frames({}))
    handshake = b"\x04" + bytes([len(ready)]) + ready
    starts = [b"\xff" + bytes(8) + b"\x7f\x03\x00NULL" + bytes(48) + handshake, handshake, b"", b""]
    seeds = {
        "zmtp": [bytes([mode, 3]) + starts[mode & 3] + traffic for mode in range(16)],
        "noise": [bytes([mode, 7]) + b"\0\x30" + bytes(range(96)) for mode in range(8)],
        "message": [b"\n".join(frames(content)) for content in CONTENTS],
    }
    for target, inputs in seeds.items():
        (folder / target).mkdir(parents=True, exist_ok=True)
        for number, data in enumerate(inputs):
            (folder / target / f"seed-{number}").write_bytes(data)
    source = "".join(path.read_text() for path in PROTOCOL.iterdir())
    names = {re.sub(r"\B[A-Z]", r"_\g<0>", name).lower() for name in re.findall(r"(\w+)(?:[:(,]| \{)", source)}
    (folder / "names.dict").write_text("".join(f'"\\"{name}\\""\n' for name in sorted(names)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""The hub's end of an upload, run here with no cluster."""

import hashlib
import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CONTENT = bytes(range(256)) * (16 << 10)
RECEIVE = """
import pathlib, resource, sys, staging, volume
target, sha256, room, size = pathlib.Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:])
resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
try:
    volume.receive(target, sys.stdin.buffer, sha256, volume.arrived(target, sha256), size)
except staging.Failure as failure:
    print(failure, len(sys.stdin.buffer.read()), "unread")
"""


def packed():
    member = tarfile.TarInfo("file")
    member.size = len(CONTENT)
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.addfile(member, io.BytesIO(CONTENT))
    return file.getvalue()


SENT = packed()


def receive(folder, arrives, room=1 << 30):
    arguments = [folder / "runtime", hashlib.sha256(SENT).hexdigest(), str(room), str(len(SENT))]
    env = {**os.environ, "PYTHONPATH": f"{ROOT / 'k8s/pod'}:{ROOT / 'deploy/host'}"}
    command = [sys.executable, "-B", "-c", RECEIVE, *arguments]
    return subprocess.run(command, input=arrives, env=env, stdout=subprocess.PIPE, check=True).stdout.decode()


@pytest.mark.parametrize(
    ("room", "arrives", "cause"),
    [(1000, SENT, "File too large"), (1 << 30, SENT[:-1] + b"?", "damaged")],
    ids=["full", "damaged"],
)
def test_an_upload_that_fails_is_read_to_its_end_says_why_and_leaves_nothing(tmp_path, room, arrives, cause):
    # Kubernetes passes on nothing of a command that ends while its input still flows.
    said = receive(tmp_path, arrives, room)
    assert cause in said and said.endswith(" 0 unread\n"), said
    assert not list(tmp_path.iterdir())


def test_an_upload_that_is_cut_is_not_used_and_goes_on_where_it_ended(tmp_path):
    assert "cut short" in receive(tmp_path, SENT[:3_000_001])
    assert not (tmp_path / "runtime").exists()
    assert receive(tmp_path, SENT[3_000_001:]) == ""
    assert [path.name for path in tmp_path.iterdir()] == ["runtime"]
    assert (tmp_path / "runtime/file").read_bytes() == CONTENT

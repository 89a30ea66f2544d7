"""The limits lie above real use."""

import re
from pathlib import Path

from guarded import MIB, Target


def test_a_push_of_1_gib_arrives_whole_and_the_controller_never_holds_it(user):
    user.up(2)
    target = Target(user)
    # The length of the pattern is odd, so a part that is lost, repeated or out of place shows.
    pattern = bytes(range(251)) * 4178
    data = pattern * 1024
    assert len(data) > 1024 * MIB
    with target.slice as hosts:
        hosts.push({"data": data, "pattern": pattern}, targets=1)
        check = "assert len(data) == 1024 * len(pattern)\n"
        check += "assert all(data.startswith(pattern, at) for at in range(0, len(data), len(pattern)))"
        hosts.run(check, targets=1, quiet=True)
        assert [host["state"] for host in hosts.status()["hosts"]] == ["idle", "idle"]
    status = Path(f"/proc/{target.process.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 < 256 * MIB
    assert "is lost" not in target.log()

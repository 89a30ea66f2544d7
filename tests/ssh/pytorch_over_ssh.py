"""`DistributedDataParallel` on four hosts with a real sshd. `make test-pytorch-backends` runs this."""

from pathlib import Path

from ssh_hosts import assert_clean, printed, up
from torch_slice import PYTHON, TRAINED, TRAINING


def test_data_parallel_gives_the_weights_of_one_process(user, start):
    hosts = start("a", "b", "c", "d", paths=[Path(PYTHON).parents[1]])
    for host in hosts:  # As Debian has it, which would make Gloo listen on loopback.
        (host.disk / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {host.name}\n")
    up(user, hosts, "--python", PYTHON, "--env", "OMP_NUM_THREADS=1")
    assert printed(user, "import os; print(os.environ['TPUKERNEL_MASTER_ADDR'])") == f"[0-3] {hosts[0].external}"
    for _ in range(2):
        assert TRAINED in user("run", TRAINING).stdout
    user("restart")
    assert TRAINED in user("run", TRAINING).stdout
    assert user.status()["in_step"] is True
    user("down", "--yes")
    assert_clean(hosts)

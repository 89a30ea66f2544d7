"""`%pxfetch` and the chips' metrics, on hosts that never import JAX."""

import concurrent.futures
import os
import socket
import stat

import grpc
import pytest
from local_slice import WITH_RANK, until_file, user_with_slice, wait_for
from notebook_user import FrontEnd, shown
from tpu_info.metrics import MetricName
from tpu_info.proto import tpu_metric_service_pb2 as messages
from tpu_info.proto import tpu_metric_service_pb2_grpc as services

import tpukernel

GIB = 1 << 30


@pytest.fixture(scope="module")
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture(scope="module")
def three(tmp_path_factory, port):
    """Each host works in a folder of its own."""
    folder = tmp_path_factory.mktemp("files")
    with user_with_slice(folder, 3, "--env", f"TPU_RUNTIME_METRICS_PORTS={port}") as user:
        user.run(
            f"{WITH_RANK}import os, pathlib, random\nos.chdir({str(folder)!r})\n"
            "os.makedirs(f'host{rank}/out/deep'); os.chdir(f'host{rank}')\n"
            "def write(name, data): pathlib.Path(name).write_bytes(data)\n"
            "write('out/own.log', b'rank %d' % rank); write('out/deep/empty [1].log', b'')\n"
            "write('out/same.bin', random.Random(0).randbytes(5 << 20)); os.chmod('out/own.log', 0o4700)"
        )
        yield user


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_folders_come_by_rank_and_equal_files_travel_once(three):
    assert three("fetch", "out").stdout == "Fetched 9 files from ranks 0-2 into fetched: 5 MiB travelled.\n"
    for rank in range(3):
        assert files_in(three.folder / f"fetched/{rank}") == files_in(three.folder.parent / f"host{rank}")
    assert sorted(os.listdir(three.folder / "fetched")) == ["0", "1", "2"]
    assert stat.S_IMODE((three.folder / "fetched/1/out/own.log").stat().st_mode) == 0o700
    assert "0 B travelled, and 9 equal files here already" in three("fetch", "out").stdout


@pytest.mark.parametrize("kernel", ["tpukernel", "python3"])
def test_patterns_and_targets(three, kernel):
    with FrontEnd(three, kernel) as notebook:
        text = notebook.run(f"%pxfetch out/**/*.log nothing* -t 1 --to {kernel}").text
        large = notebook.run(f"%pxfetch out/same.bin -t 0 --to {kernel}-large")
    assert "| 4 MiB of 5 MiB" in str(large.messages) and "Fetching" not in large.text
    assert "[1] Nothing matches nothing*" in text
    assert files_in(three.folder / kernel) == {"1/own.log": b"rank 1", "1/deep/empty [1].log": b""}


def test_nothing_is_replaced_unasked_or_written_outside_the_folder(three, tmp_path):
    to, outside = tmp_path / "to", tmp_path / "outside"
    (to / "0").mkdir(parents=True)
    outside.mkdir()
    (outside / "mine").write_text("mine")
    (to / "0/own.log").symlink_to(outside / "mine")
    refusal = three("fetch", "out/own.log", "--to", to, code=None)
    assert refusal.returncode and "1 file here would be replaced" in refusal.stderr and "--yes" in refusal.stderr
    assert os.listdir(to) == ["0"]
    three("fetch", "out/../out/own.log", "--to", to, "--yes")
    assert files_in(to) == {f"{rank}/own.log": b"rank %d" % rank for rank in range(3)}
    (to / "2/out").symlink_to(outside)
    assert "is a link or a file" in three("fetch", "out", "--to", to, "--yes", code=1).stderr
    assert files_in(outside) == {"mine": b"mine"}


def test_the_parent_of_a_link_is_that_of_where_it_leads(three, tmp_path):
    three.run("os.symlink('out/deep', 'latest'); write('own.log', b'another')")
    for number, path in enumerate(["latest/../own.log", "latest/../o*.log"]):
        three("fetch", path, "-t", 1, "--to", tmp_path / str(number))
        assert files_in(tmp_path / str(number)) == {"1/own.log": b"rank 1"}


def test_what_cannot_be_fetched_is_named(three, tmp_path):
    three.run(
        "os.mkdir('odd'); os.mkfifo('odd/pipe'); os.symlink('..', 'odd/loop'); os.symlink('gone', 'odd/dangling')\n"
        "write('odd/own.log', b''); open(b'odd/\\xff', 'w').close()"
    )
    done = three("fetch", "odd", "-t", 0, "--to", tmp_path)
    for words in ("pipe: it is not a regular", "loop: it is a link to a folder", "dangling: No such", "not UTF-8"):
        assert words in done.stderr
    assert list(files_in(tmp_path)) == ["0/odd/own.log"]
    assert "would both be `own.log`" in three("fetch", "odd/own.log", "out/own.log", code=1).stderr
    assert "[0-2] Nothing matches absent" in three("fetch", "absent", code=None).stderr


def test_files_come_while_a_cell_hangs_and_nothing_starts_jax(three, tmp_path):
    with tpukernel.connect(connection_file=three.connection_file) as hosts:
        cell = hosts.run(until_file(tmp_path / "go"), block=False)
        assert "Fetched 3 files" in hosts.fetch("out/own.log", to=tmp_path / "now", now=True)
        with pytest.raises(tpukernel.Error, match="on ranks 0-2, JAX has not started"):
            hosts.profile(seconds=1)
        assert not cell.done
        (tmp_path / "go").touch()
        assert "JAX has not started on ranks 0-2" in hosts.mem()
        hosts.run("import sys; assert 'jax' not in sys.modules and 'numpy' not in sys.modules")


class Metrics(services.RuntimeMetricServiceServicer):
    """libtpu's service, for two chips of two devices each. It lists them in no order."""

    def __init__(self):
        self.values = {
            MetricName.MEMORY_USAGE.value: {3: GIB, 0: 6 * GIB, 2: GIB, 1: 6 * GIB},
            MetricName.TOTAL_MEMORY.value: dict.fromkeys(range(4), 8 * GIB),
            MetricName.DUTY_CYCLE_PCT.value: {1: 0.0, 0: 92.6},
        }

    def GetRuntimeMetric(self, request, context):
        if request.metric_name not in self.values:
            context.abort(grpc.StatusCode.NOT_FOUND, "no such metric")
        response = messages.MetricResponse()
        for device, value in self.values[request.metric_name].items():
            metric = response.metric.metrics.add()
            metric.attribute.key, metric.attribute.value.int_attr = "device-id", device
            setattr(metric.gauge, "as_int" if type(value) is int else "as_double", value)
        return response


def test_the_chips_show_while_their_service_is_there(three, port):
    def wait_for_chips(*chips):
        names = ("bytes_used", "bytes_limit", "duty_cycle_percent")
        expected = [[dict(zip(names, chip, strict=True)) for chip in chips]] * 3
        wait_for(lambda: [host["chips"] for host in three.status()["hosts"]] == expected, expected)

    wait_for_chips()
    assert "chip" not in three("status").stdout
    metrics, server = Metrics(), grpc.server(concurrent.futures.ThreadPoolExecutor(2))
    services.add_RuntimeMetricServiceServicer_to_server(metrics, server)
    server.add_secure_port(f"127.0.0.1:{port}", grpc.local_server_credentials())
    server.start()
    # The GIL is held for good, so the worker can't be the one that reads them.
    hang = three.start("run", "-c", "import ctypes; ctypes.PyDLL(None).pause()")
    try:
        three.wait_for_states("busy", "busy", "busy")
        wait_for_chips((12 * GIB, 16 * GIB, 93), (2 * GIB, 16 * GIB, 0))
        text = three("status").stdout
        assert "6 chips of 16.0 GiB: memory 2.0 GiB - 12.0 GiB, duty cycle 0% - 93%\n" in text
        assert "[2]  12.0 GiB, 93%  2.0 GiB, 0%\n" in text
        with FrontEnd(three) as notebook:
            assert shown(notebook.run("%pxstatus"), "text/html")[0].count('title="12.0 GiB, 93%"') == 6
        del metrics.values[MetricName.TOTAL_MEMORY.value]
        wait_for_chips((12 * GIB, None, 93), (2 * GIB, None, 0))
    finally:
        server.stop(0).wait()
        three("interrupt", "--cell", three.status()["hosts"][0]["cell"])
        hang.communicate()
    wait_for_chips()


def test_a_chart_outlives_a_host(three, tmp_path):
    code = f"for loss in range(9 + rank): pass\n{until_file(tmp_path / 'go')}if rank == 2: os._exit(1)"
    with FrontEnd(three) as notebook:
        cell = notebook.begin(code, "--plot loss").wait_for("11 steps")
        (tmp_path / "go").touch()
        assert cell.wait().status == "error"
    assert "max 10" in cell.text and "The last steps of rank 2 are missing" in cell.text

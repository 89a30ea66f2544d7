"""What a cell does to its process must not end the worker, or lose its output."""

import os
import signal

import pytest

import tpukernel


def test_running_out_of_files_keeps_the_variables(fresh_host):
    error = fresh_host.fail("""
import resource, subprocess
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
child, files = subprocess.Popen(["sleep", "600"]), []
while True: files.append(open("/dev/null"))""")
    assert "Too many open files" in error.evalue
    text = fresh_host.run("print(len(files) > 100)")
    assert "True" in text and "Too many open files" in text
    with pytest.raises(tpukernel.Error, match="Too many open files"):
        fresh_host.client.push({"large": bytes(8 << 20)})
    assert fresh_host.run("files.clear(); print('well')") == "well\n"


@pytest.mark.parametrize("error", ["TimeoutError", "SystemExit", "KeyboardInterrupt"])
@pytest.mark.parametrize("ending", ["pass", "await asyncio.sleep(0)"])
def test_a_handler_that_raises_between_cells_is_shown(host, error, ending):
    cell = host.begin(f"def late(*_): raise {error}('too ' + 'late')\nsignal.signal(signal.SIGUSR1, late)\n{ending}")
    cell.wait()
    os.kill(host.client.status()["hosts"][0]["worker_pid"], signal.SIGUSR1)
    host.wait_for_text(cell, f"{error}: too late")
    assert (
        host.run("signal.getsignal(signal.SIGUSR1) is signal.signal(signal.SIGUSR1, signal.SIG_DFL) is late")
        == "True\n"
    )


def test_a_handler_that_raises_in_the_middle_of_a_write_reaches_the_cell_and_tears_nothing(host):
    lines = (
        host.user.run("""
def expire(*_): raise TimeoutError
signal.signal(signal.SIGALRM, expire)
for _ in range(20):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.0002)
        while True: sys.stdout.write("x" * 600 + "\\n")
    except TimeoutError:
        pass
print("end")""")
        .stdout.replace("[0] ", "")
        .splitlines()
    )
    assert lines[-1] == "end" and set(lines[:-1]) <= {"x" * 600}


def test_python_and_the_descriptor_stay_in_order_however_quickly_they_alternate(host):
    shown = host.run("import os\nfor _ in range(500):\n    os.write(1, b'a')\n    sys.stdout.write('b')\nprint()")
    assert shown == "ab" * 500 + "\n"


@pytest.mark.parametrize(
    "wrapper",
    [
        "io.TextIOWrapper(sys.stdout.buffer, encoding='utf-8')",
        "io.TextIOWrapper(sys.stdout.detach(), encoding='utf-8')",
        "open(sys.stdout.fileno(), 'w', encoding='utf-8', closefd=False)",
    ],
)
def test_a_rewrapped_stdout_loses_nothing(host, wrapper):
    host.run("ours = sys.stdout")
    for _ in range(2):
        assert host.run(f"sys.stdout = {wrapper}\nprint('é')\ndisplay(1)\nprint('after')") == "é\n1\nafter\n"
        assert host.run("print('next')") == "next\n"
    host.run("sys.stdout = ours")


def test_a_script_that_reopens_stdout_runs_twice(host):
    (host.user.folder / "reopen.py").write_text("import os, sys\nsys.stdout = os.fdopen(1, 'w')\nprint('line')")
    assert [host.user("run", "reopen.py").stdout for _ in range(2)] == ["[0] line\n"] * 2
    assert host.run("_ = os.system('echo child')") == "child\n"


def test_reconfigure_is_as_in_plain_python(fresh_host):
    code = "import sys; sys.stdout.reconfigure(encoding='ascii', errors='replace'); print('é', sys.stdout.encoding)"
    assert fresh_host.run(code) == "? ascii\n"
    assert fresh_host.run("sys.stdout.reconfigure(encoding='utf-8', line_buffering=True); print('é')") == "é\n"
    assert fresh_host.fail("sys.stdout.reconfigure(encoding='none')").ename == "LookupError"


def test_a_closed_stream_is_closed_until_the_cell_ends(host):
    assert "closed file" in host.fail("sys.stdout.close(); sys.stderr.close(); print(1)").evalue
    assert host.run("print(1); sys.stdout.close(); sys.stdout.closed") == "1\nTrue\n"
    host.run("with open(os.devnull, 'w') as sys.stdout: pass")
    assert host.run("print(2)") == "2\n"


def test_a_stream_that_cannot_flush_says_so(host):
    assert "No space left" in host.run("ours, sys.stdout = sys.stdout, open('/dev/full', 'w'); print(1)")
    host.run("full, sys.stdout = sys.stdout, ours")


@pytest.fixture
def forking(host):
    """From 3.12, Python warns of a fork in any process that has threads, as every kernel has."""
    host.run("import warnings; warnings.filterwarnings('ignore', 'This process .* is multi-threaded')")


@pytest.mark.parametrize(
    ("ending", "code", "shown"),
    [
        ("sys.exit()", 0, ""),
        ("sys.exit(0)", 0, ""),
        ("sys.exit(3)", 3, ""),
        ("exit(4)", 4, ""),
        ("sys.exit('why')", 1, "why\n"),
        ("1 / 0", 1, "ZeroDivisionError: division by zero\n"),
        ("raise KeyboardInterrupt", -signal.SIGINT, "KeyboardInterrupt\n"),
    ],
)
def test_a_forked_child_exits_as_in_plain_python(host, forking, ending, code, shown):
    text = host.run(f"if (pid := os.fork()) == 0: {ending}\nstatus = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])")
    assert text.endswith(shown) and (shown or not text) and "interactiveshell" not in text
    assert host.run("status") == f"{code}\n"


def test_a_forked_childs_displays_show_as_text(host, forking):
    assert host.run("if not (pid := os.fork()): display('child'); os._exit(0)\nos.waitpid(pid, 0);") == "'child'\n"


def test_a_forked_child_flushes_its_files_and_runs_only_its_own_atexit(host, forking):
    text = host.run("""
import atexit
atexit.register(print, "the parent's")
if (pid := os.fork()) == 0:
    atexit.register(print, "the child's")
    left_open = open("left-open", "w")
    left_open.write("kept")
    sys.exit()
os.waitpid(pid, 0)
atexit.unregister(print)""")
    assert text == "the child's\n" and (host.user.folder / "left-open").read_text() == "kept"

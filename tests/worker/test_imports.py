"""Hosts and their children run the code that the user has now. tests/faults_root has the same on a caching mount."""

import os
import subprocess

import pytest

SCRIPT = """\
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
context = multiprocessing.get_context(sys.argv[1])
class Answer(tuple): pass
def answer():
    return Answer([{word!r}, __file__, sys.argv[0]])
def ask_a_child():
    with context.Pool(1) as pool:
        return pool.apply(answer)
def fail():
    return 1 / 0
if __name__ == "__main__":
    with ProcessPoolExecutor(1, context) as executor:
        print(*executor.submit(answer).result(), *executor.submit(ask_a_child).result())
        print(executor.submit(fail).exception().__cause__)
"""


def keep_times(path, change):
    before = path.stat()
    change()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_an_edit_that_keeps_the_size_and_time_is_imported(host):
    module = host.user.folder / "edited.py"
    module.write_text("VALUE = 1")
    assert host.run("import edited, importlib; edited.VALUE") == "1\n"
    assert list((host.user.folder / "__pycache__").glob("edited.*.pyc"))
    keep_times(module, lambda: module.write_text("VALUE = 2"))
    assert host.run("importlib.reload(edited).VALUE") == "2\n"


def test_unchanged_code_is_not_compiled_again(host):
    (host.user.folder / "steady.py").write_text("VALUE = 1")
    host.run("import importlib, steady")
    (bytecode,) = (host.user.folder / "__pycache__").glob("steady.*.pyc")
    before = bytecode.stat()
    host.run("importlib.reload(steady)")
    assert (bytecode.stat().st_ino, bytecode.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_a_new_module_is_found_in_a_folder_that_keeps_its_time(host):
    assert host.fail("import newcomer").ename == "ModuleNotFoundError"
    keep_times(host.user.folder, lambda: (host.user.folder / "newcomer.py").write_text("VALUE = 3"))
    assert host.run("import newcomer; newcomer.VALUE") == "3\n"


def test_a_syntax_error_in_a_module_shows_no_frames_of_the_import(host):
    (host.user.folder / "broken.py").write_text("def (")
    text = "".join(host.fail("import broken").traceback)
    assert "broken.py" in text and "importlib" not in text


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_spawned_children_run_the_script_that_was_sent(host, tmp_path, method):
    (host.user.folder / "train.py").write_text(SCRIPT.format(word="the host's"))
    for word in ("first", "second"):
        (tmp_path / "train.py").write_text(SCRIPT.format(word=word))
        command = [host.user.binary, "run", "train.py", method]
        text = subprocess.check_output(command, cwd=tmp_path, env=host.user.env, text=True)
        assert text.startswith(f"[0] {word} train.py train.py {word} train.py train.py\n"), text
        assert 'File "train.py", line 11, in fail' in text and "return 1 / 0" in text


def test_a_cells_spawned_children_run_no_earlier_script(host):
    (host.user.folder / "loud.py").write_text("print('ran')")
    host.user("run", "loud.py")
    host.run("from multiprocessing import get_context")
    code = "with get_context('spawn').Pool(1) as pool: print(pool.apply(abs, [-1]))"
    assert host.run(code) == "1\n"


@pytest.mark.parametrize(
    "code",
    [
        "import asyncio; asyncio.get_running_loop(); print(asyncio.run(asyncio.sleep(0, 'ran')))",
        "async def run(): return 'ran'\nprint(await run())",
        "import uvloop, asyncio; asyncio.get_running_loop(); print(uvloop.run(asyncio.sleep(0, 'ran')))",
    ],
    ids=["asyncio", "await", "uvloop"],
)
def test_asyncio_is_imported_only_on_demand_and_the_loop_is_then_running(fresh_host, code):
    fresh_host.run("import sys; was_there = 'asyncio' in sys.modules")
    assert fresh_host.run(code) == "ran\n"
    fresh_host.run("import asyncio; await asyncio.create_task(asyncio.sleep(0))")
    # Older ones import it themselves.
    fresh_host.run("import IPython; assert not was_there or IPython.version_info < (9, 19)")

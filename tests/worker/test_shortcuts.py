"""The worker's shortcuts must never change what a cell means or shows."""

import os
from collections import Counter
from pathlib import Path

COMPARE = r"""
import random
shell = get_ipython()
%macro -q mac 1
pieces = ["x", "print", "pwd", "ls", "time", "exit", "mac", "a.b", "é", "1", "= ", "(", ")", "'", '"' * 3, "#",
          ":", "\\",
          " ", "  ", "\t", "\n", "\n", "\r", "\f", "\u2028", "\xa0", "%", "%%", "!", "?", ",", ";", "/", ">>> ", "... ",
          "In [1]: ", "...: "]

def outcome(transform, cell):
    try:
        return transform(cell)
    except Exception as error:
        return type(error)

def compare(cells):
    generator = random.Random(7)
    for _ in range(cells):
        cell = "".join(generator.choices(pieces[:8]) + generator.choices(pieces, k=generator.randrange(7)))
        ours, theirs = outcome(shell.transform_cell, cell), outcome(type(shell).transform_cell.__get__(shell), cell)
        assert ours == theirs, (cell, ours, theirs)

assert "transform_cell" in vars(shell)
compare(10_000)
shell.autocall, shell.show_rewritten_input = 2, False
compare(1000)
shell.autocall = 0
shell.input_transformers_post.append(lambda lines: [*lines, "# added\n"])
compare(1000)
print("alike")
"""


def test_cells_are_transformed_exactly_as_ipython_would(user, hosts_python):
    user.up(1, "--python", hosts_python)
    user.run("first = 1")
    assert user.run(COMPARE).stdout == "[0] alike\n"


def test_damaged_bytecode_is_compiled_again(user, hosts_python):
    user.up(1, "--python", hosts_python)
    user("restart")
    files = list(Path(user.env["IPYTHONDIR"], "tpukernel").iterdir())
    assert len(files) > 5
    sizes = [file.stat().st_size for file in files]
    for file, size in zip(files, sizes, strict=True):
        os.truncate(file, size // 2)
    user("restart")
    assert user.run("print(1)").stdout == "[0] 1\n"
    assert all(file.stat().st_size > size * 0.9 for file, size in zip(files, sizes, strict=True))


def test_a_signal_handler_that_prints_never_tears_a_line(user, hosts_python):
    user.up(1, "--python", hosts_python)
    code = """
import signal, sys
def tick(*_):
    sys.stdout.write("t" * 600 + "\\n")
left = 20_000
signal.signal(signal.SIGALRM, tick)
signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
while left:
    left -= 1
    sys.stdout.write("x" * (left % 2 * 600 + 9) + "\\n")
signal.setitimer(signal.ITIMER_REAL, 0);
"""
    lines = Counter(user.run(code).stdout.splitlines())
    assert lines.pop("[0] " + "t" * 600) > 0
    assert lines == {"[0] " + "x" * 9: 10_000, "[0] " + "x" * 609: 10_000}


def test_files_named_like_pythons_own_modules_do_not_stop_a_worker(user, hosts_python):
    for name in ("json", "struct", "contextlib", "random"):
        (user.folder / f"{name}.py").write_text("raise SystemExit('shadowed')")
    (user.folder / "mine.py").write_text("WORD = 'found'")
    user.up(1, "--python", hosts_python)
    assert user.run("import mine; print(mine.WORD)").stdout == "[0] found\n"


def test_the_history_of_inputs_is_kept_and_configurable(user, hosts_python):
    user.up(1, "--python", hosts_python)
    for code in "a = 1", "b = 2", "%config HistoryManager.db_log_output = True":
        user.run(code)
    shown = user.run("print(_iii, _ii, get_ipython().history_manager.db_log_output, sep='|')").stdout
    assert shown == "[0] a = 1|b = 2|True\n"
    assert user.status()["hosts"][0]["switched_off"] == []

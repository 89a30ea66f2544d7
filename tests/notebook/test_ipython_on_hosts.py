"""IPython's own features, in the slice's kernel and in `%%px` cells."""

import subprocess
import sys
from pathlib import Path

import pip
import psutil
from local_slice import WITH_RANK, is_alive, until_file, wait_for
from notebook_user import FrontEnd, shown
from tiny_wheel import write_wheel


def test_matplotlib_inline(either):
    cell = either.cell("%matplotlib inline\nimport matplotlib.pyplot as plt\nplt.plot([1, 2]);", "-t 0-1")
    assert len(shown(cell, "image/png")) == 1 and "[0-1]" in cell.text


def test_time(either):
    for code in ["%time 6 * 7", "%%time\n6 * 7"]:
        text = either.cell(code).text
        assert "Wall time" in text and text.endswith("[0-3] 42\n")


def test_an_error_under_run_or_capture_fails_the_cell(either, tmp_path):
    fails = "import os; 1 / (int(os.environ['TPUKERNEL_RANK']) - 1);"
    (tmp_path / "train.py").write_text(fails)
    for code in [f"%run {tmp_path}/train.py", f"%%capture\n{fails}"]:
        cell = either.cell(code, status="error")
        assert cell.text.count("ZeroDivisionError: division by zero") == 1 and "[1]" in cell.text
        either.cell(code, "-t 0")
    assert "KeyError" in either.cell("try: {}[0]\nexcept KeyError: get_ipython().showtraceback()").text


def test_shell_commands(either):
    assert either.cell("word = 'hi'\n!echo {word} $word").text == "[0-3] hi hi\n"
    assert either.cell("def f(local):\n    !echo {local}\nf('inner')").text == "[0-3] inner\n"
    assert either.cell("lines = !echo a; echo b\nlines").text == "[0-3] ['a', 'b']\n"
    assert either.cell("!cat; exit 3\n_exit_code").text == "[0-3] 3\n"


def test_a_shell_command_does_not_fork_the_worker(either):
    code = "import os\nforks = []\nos.register_at_fork(before=lambda: forks.append(1))\n!true\nforks"
    assert either.cell(code).text == "[0-3] []\n"


def test_an_interrupt_ends_a_shell_command_and_its_cell(either):
    cell = either.begin("!trap '' INT; sleep 600 & echo pid $!; wait\nprint('went' + ' on')", "-t 0").wait_for(
        "[0] pid"
    )
    pid = int(cell.text.split()[2])
    either.manager.interrupt_kernel()
    assert cell.wait().reply["ename"] == "KeyboardInterrupt" and "went on" not in cell.text
    wait_for(lambda: not is_alive(pid), "the command to end")


def test_top_level_await_and_asyncio_run(either):
    assert either.cell("import asyncio\nawait asyncio.sleep(0, 'awaited')").text == "[0-3] 'awaited'\n"
    assert either.cell("asyncio.run(asyncio.sleep(0, 'ran'))").text == "[0-3] 'ran'\n"


def test_tasks_run_between_cells_even_after_one_exits(either, tmp_path):
    code = (
        "import asyncio, os, sys\n"
        "async def later(name, then):\n"
        f"    while not os.path.exists(f'{tmp_path}/{{name}}'): await asyncio.sleep(0.01)\n"
        "    print(name)\n    then()\n"
        "tasks = [asyncio.create_task(later('exits', sys.exit)), asyncio.create_task(later('stays', list))]"
    )
    cell = either.cell(code)
    for name in ("exits", "stays"):
        (tmp_path / name).touch()
        cell.wait_for(f"[0-3] {name}")


def test_an_interrupted_await_does_not_go_on(either):
    cell = either.begin("import asyncio\ngo = asyncio.Event()\nprint('in')\nawait go.wait()\nwent_on = 1").wait_for(
        "[0-3] in"
    )
    either.manager.interrupt_kernel()
    assert cell.wait().reply["ename"] == "KeyboardInterrupt"
    assert either.cell("go.set()\nawait asyncio.sleep(0.01)\n'went_on' in dir()").text == "[0-3] False\n"


def test_a_wide_table_is_cut_as_in_a_notebook(kernel):
    (table,) = shown(kernel.cell("import pandas\npandas.DataFrame([range(500)])", "-t 0"), "text/html")
    assert table.count("<td>") == 21


def test_hosts_that_share_an_environment_install_once(user, tmp_path):
    environment = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    (packages,) = environment.glob("lib/*/site-packages")
    folders = dict.fromkeys([str(Path(pip.__file__).parents[1]), *filter(None, sys.path)])
    (packages / "outer.pth").write_text("\n".join(folders))
    # Each pip notes that it ran, and waits until every host is in the cell.
    note = f"open({str(tmp_path / 'pips')!r}, 'a').write('.')\n    {until_file(tmp_path / 'go')}"
    (packages / "counting.py").write_text(f"import sys\nif 'pip' in sys.orig_argv:\n    {note}")
    (packages / "counting.pth").write_text("import counting")
    write_wheel(tmp_path / "tiny-1-py3-none-any.whl", "tiny")
    user.up(3, "--python", environment / "bin" / "python")
    install = f"%pip install --no-index --disable-pip-version-check --find-links {tmp_path}"
    with FrontEnd(user) as kernel:
        cell = kernel.begin(f"{install} 'tiny>=1'\nimport tiny\ntiny.VALUE")
        workers = [psutil.Process(host["worker_pid"]) for host in user.status()["hosts"]]
        for worker in workers:
            wait_for(lambda w=worker: any(file.path.endswith("install.lock") for file in w.open_files()), "its turn")
        (tmp_path / "go").touch()
        assert cell.wait().text.count("[0-2] Successfully installed tiny-1") == 1, cell.text
        assert cell.text.endswith("[0-2] 5\n") and (tmp_path / "pips").read_text() == "."
        assert kernel.cell(f"{install} absent", "-t 0", status="error").reply["ename"] == "InstallError"


def test_hosts_that_share_a_disk_append_once(kernel, tmp_path):
    for _ in range(2):
        cell = kernel.cell(f"%%writefile -a '{tmp_path}/my notes'\nline\n")
        assert cell.text == f"[0-3] Appending to {tmp_path}/my notes\n"
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("my notes", "line\nline\n")]
    kernel.cell(f"{WITH_RANK}folder = {str(tmp_path)!r}")
    kernel.cell("%%writefile -a {folder}/{rank}\nown\n")
    assert [(tmp_path / str(rank)).read_text() for rank in range(4)] == ["own\n"] * 4
    append = "get_ipython().run_cell_magic('writefile', f'-a {folder}/all', f'{rank % 2}')"
    kernel.cell(f"import time; time.sleep(rank / 10)\n{append}\nopen(f'{{folder}}/all').close()")
    assert sorted((tmp_path / "all").read_text()) == ["0", "1"]


BACKEND = """
import shutil
def build_wheel(folder, *_, **__):
    shutil.copy("built.zip", f"{folder}/project-1-py3-none-any.whl")
    return "project-1-py3-none-any.whl"
"""


def test_pip_takes_a_wheel_and_a_project_that_only_the_notebook_has(four, kernel, tmp_path):
    project = four.folder / "my project"
    project.mkdir(exist_ok=True)
    (project / "pyproject.toml").write_text('[build-system]\nrequires = []\nbuild-backend = "b"\nbackend-path = ["."]')
    (project / "b.py").write_text(BACKEND)
    write_wheel(project / "built.zip", "project")
    write_wheel(four.folder / "single-1-py3-none-any.whl", "single")
    install = f"%pip install --no-index --disable-pip-version-check --target {tmp_path}/packages"
    kernel.cell(f"import os; os.chdir({str(tmp_path)!r})")
    try:
        cell = kernel.cell(f"{install} single-1-py3-none-any.whl './my project'", "-t 0-1")
    finally:
        kernel.cell(f"os.chdir({str(four.folder)!r})")
    assert "[0-1] Successfully installed project-1 single-1" in cell.text and "tpukernel-host" not in cell.text

"""%pxsync. The synced folders are not where the hosts work, so only a sync can bring them there."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from flaky_link import FlakyLink
from jupyter_kernel import Kernel

import tpukernel


def write(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(text.encode())
    return folder


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def copies_of(hosts, module):
    hosts.run(f"import {module} as synced")
    return [Path(file).parent for file in hosts.pull("synced.__file__")]


def test_each_host_gets_its_own_copy_of_what_git_would_keep(hosts, tmp_path):
    kept = {
        ".gitignore": "\ufeff*.log\r\n!keep.log\r\n/build/\r\n[broken\r\n",
        "top.py": "",
        "keep.log": "",
        "a folder/é.json": "{}",
        "src/inner/__init__.py": "",
        "src/build/x": "",
        "src/.gitignore": "secret*",
        "run.sh": "#!/bin/sh\necho ran",
    }
    left = ["debug.log", "build/x", "src/secret.py", "parent.bin", "__pycache__/x", "env/pyvenv.cfg", "env/lib.py"]
    write(tmp_path, {".gitignore": "*", "repo/.git/HEAD": "", "repo/.gitignore": "*.bin", "shared.txt": "linked"})
    project = write(tmp_path / "repo/project", {**kept, **dict.fromkeys(left, "")})
    (project / "run.sh").chmod(0o755)
    for name, target in {"link.txt": tmp_path / "shared.txt", ".#top.py": "nowhere", "circle": project}.items():
        (project / name).symlink_to(target)
    os.mkfifo(project / "pipe")
    before = files_in(tmp_path)

    hosts.sync(project)
    copies = copies_of(hosts, "top")
    assert len({*copies, project}) == 5 and files_in(tmp_path) == before
    assert [files_in(copy) for copy in copies] == [{*kept, "link.txt"}] * 4
    assert (copies[0] / "link.txt").read_text() == "linked" and not (copies[0] / "link.txt").is_symlink()
    assert hosts.run("import inner, os; _ = os.system(f'{synced.__file__[:-6]}run.sh')").text == "[0-3] ran\n"


def test_an_edit_reaches_everything_that_was_imported(notebook, tmp_path):
    model = "RATE = {0}\ndef f(): return {0}\nclass Model:\n    def g(self): return {0}\n"
    files = {
        "__init__.py": "from .use import doubled",
        "model.py": model.format(1) + "removed = 1",
        "use.py": "from .model import RATE\ndef doubled(): return 2 * RATE",
        "apart.py": "print('apart')",
    }
    folder = write(tmp_path / "my lib/edited", files)
    assert notebook.run(f"%pxsync '{folder}'").text == "[0-3] edited: 4 files copied\n"
    notebook.px("import edited.apart\nfrom edited.model import RATE, Model, f as alias\nheld = [alias, Model()]")
    assert notebook.run(f"%pxsync '{folder}/'").text == "[0-3] edited: up to date\n"

    write(folder, {"model.py": model.format(2)})
    assert notebook.run(f"%pxsync '{folder}'").text == (
        "[0-3] edited: 1 file copied\n"
        "[0-3] `RATE` has its new value from `edited.model`.\n"
        "[0-3] Reloaded edited, edited.model, edited.use\n"
    )
    write(folder, {"model.py": model.format(3)})
    notebook.run(f"%pxsync '{folder}'")
    notebook.px(
        "assert (edited.doubled(), RATE, alias(), held[0](), held[1].g()) == (6, 3, 3, 3, 3)\n"
        "assert isinstance(held[1], Model) and Model is edited.model.Model and not hasattr(edited.model, 'removed')"
    )


def test_a_module_that_fails_keeps_its_old_code_until_it_is_mended(hosts, tmp_path):
    hosts.sync(write(tmp_path, {"fragile.py": "value = 1"}))
    hosts.run("import fragile")
    for broken, name in [("value = (", "SyntaxError"), ("value = 2\n1 / 0", "ZeroDivisionError")]:
        write(tmp_path, {"fragile.py": broken})
        for _ in range(2):
            with pytest.raises(tpukernel.CellError) as raised:
                hosts.sync(tmp_path)
            assert raised.value.ename == name and "fragile.py" in "".join(raised.value.traceback)
        assert hosts.pull("fragile.value") == 1
    hosts.sync(write(tmp_path, {"fragile.py": "value = 3"}))
    assert hosts.pull("fragile.value") == 3


def test_tracebacks_and_warnings_name_the_users_file_and_so_fold(notebook, tmp_path):
    source = "import warnings\ndef f():\n    warnings.warn('old')\n    return 1 / 0  # as synced"
    folder = write(tmp_path / "folding", {"__init__.py": "", "fails.py": source})
    notebook.run(f"%pxsync {folder}")
    (folder / "fails.py").unlink()
    text = notebook.px("from folding import fails; fails.f()", status="error").text
    assert f"[0-3] {folder}/fails.py:3: UserWarning: old" in text
    assert text.count("# as synced") == 1 and "[0]" not in text


def test_what_was_removed_goes_and_what_the_hosts_wrote_stays(hosts, tmp_path):
    hosts.sync(write(tmp_path, {"stays.py": "", "goes/__init__.py": "", "changed.txt": "original"}))
    hosts.run("import goes")
    copy = copies_of(hosts, "stays")[1]
    write(copy, {"results.txt": "", "changed.txt": "changed on a host"})
    (tmp_path / "goes/__init__.py").unlink()
    (tmp_path / "goes").rmdir()
    hosts.sync(write(tmp_path, {"goes": "now a file"}))
    assert files_in(copy) == {"stays.py", "goes", "changed.txt", "results.txt"}
    assert (copy / "changed.txt").read_text() == "original"
    with pytest.raises(tpukernel.CellError, match="No module named 'goes'"):
        hosts.run("import goes")


def test_a_module_from_the_original_folder_moves_over_and_pythons_own_do_not(hosts, four):
    folder = write(four.folder, {"nearby.py": "value = 1"})
    hosts.run("import importlib; importlib.invalidate_caches(); import nearby")
    write(folder, {"nearby.py": "value = 2", "json.py": "raise SystemExit"})
    try:
        with pytest.raises(tpukernel.CellError, match="nothing was synced: `json` is already imported from"):
            hosts.sync(folder)
    finally:
        (folder / "json.py").unlink()
    assert hosts.pull("nearby.value") == 1
    hosts.sync(folder)
    assert hosts.pull("nearby.value") == 2
    hosts.run("import json; json.dumps(1)")


def install(hosts, folder, files):
    hosts.run(f"import sys; sys.path.append({str(write(folder, files))!r})")


def test_an_installed_module_gives_way_unless_it_is_imported(hosts, tmp_path):
    install(hosts, tmp_path / "site", {"taken/__init__.py": "value = 1", "untaken.py": "value = 1"})
    hosts.run("import taken", targets=2)
    project = write(tmp_path / "project", {"taken/__init__.py": "value = 2", "untaken.py": "value = 2"})
    with pytest.raises(tpukernel.CellError, match=r"\[2\] .*`taken` is already imported from .*/site/taken") as raised:
        hosts.sync(project)
    assert "%pxrestart" in "".join(raised.value.traceback)
    hosts.run("assert __import__('importlib.util').util.find_spec('untaken').origin.endswith('/site/untaken.py')")
    hosts.sync(write(project, {".ignore": "taken"}))
    hosts.run("import untaken; assert untaken.value == 2")


def test_a_module_that_would_win_is_named(hosts, tmp_path):
    install(hosts, tmp_path / "site", {"regular/__init__.py": "", "regular/train.py": "", "hooked.py": ""})
    hosts.run(f"""import importlib.util, types
def find_spec(name, *_):
    return importlib.util.spec_from_file_location(name, "{tmp_path}/hooked.py") if name == "editable" else None
sys.meta_path.insert(0, types.SimpleNamespace(find_spec=find_spec))""")
    for path, message in {
        "regular/train.py": "`import regular.train` would take .*/site/regular/train.py",
        "editable.py": "`import editable` would take .*/hooked.py",
        "_symtable.py": "`_symtable`.* Python itself|`import _symtable` would take Python itself",
    }.items():
        with pytest.raises(tpukernel.CellError, match=message):
            hosts.sync(write(tmp_path / Path(path).stem / "project", {path: ""}))
    hosts.run("del sys.meta_path[0]")


def test_a_package_of_another_synced_folder_is_replaced_whole(hosts, tmp_path):
    hosts.sync(write(tmp_path / "one", {"twice/__init__.py": "", "twice/a.py": "value = 1", "twice/b.py": ""}))
    hosts.run("import twice.a, twice.b")
    with pytest.raises(tpukernel.CellError, match=r"`twice.a`.* one/twice/a.py of another synced folder"):
        hosts.sync(write(tmp_path / "two", {"twice/a.py": "value = 2"}))
    hosts.sync(write(tmp_path / "two", {"twice/__init__.py": ""}))
    assert hosts.pull("twice.a.value") == 2
    with pytest.raises(tpukernel.CellError, match=r"No module named 'twice\.b'"):
        hosts.run("import twice.b")


def test_a_compiled_module_that_would_go_on_running_is_named(hosts, tmp_path):
    built = Path(psutil._psutil_linux.__file__ if psutil.LINUX else psutil._psutil_osx.__file__)
    name = built.name.partition(".")[0]
    folder = write(tmp_path / "native", {"__init__.py": "", f"{name}.py": ""})
    shutil.copy(built, folder)
    hosts.sync(folder)
    with pytest.raises(tpukernel.CellError, match=f"`import native.{name}` would take the older {built.name}"):
        hosts.sync(write(folder, {f"{name}.py": "edited = True"}))
    hosts.run(f"import native.{name}")
    (folder / built.name).write_bytes(built.read_bytes() + b"\0")
    with pytest.raises(tpukernel.CellError, match=f"`native.{name}` is imported from .*compiled"):
        hosts.sync(folder)


def test_a_folder_is_listed_once_however_many_of_its_files_go(hosts, tmp_path):
    hosts.sync(write(tmp_path, {"remains.txt": "", **{f"many/deep/{n}.txt": "" for n in range(200)}}), targets=0)
    shutil.rmtree(tmp_path / "many")
    counting = (
        "listed = []; sys.addaudithook(lambda event, args: event in ('os.listdir', 'os.scandir') and note(args[0]))"
    )
    hosts.run(f"import sys; note = lambda path: listed.append(str(path)); {counting}", targets=0)
    hosts.sync(tmp_path, targets=0)
    hosts.run("note = id; assert 0 < sum(path.endswith('/deep') for path in listed) < 5", targets=0)


def test_nothing_is_written_outside_the_copy(hosts, tmp_path):
    project, outside = write(tmp_path / "project", {"guarded.py": ""}), tmp_path / "outside"
    outside.mkdir()
    hosts.sync(project)
    (copies_of(hosts, "guarded")[2] / "data").symlink_to(outside)
    with pytest.raises(tpukernel.CellError, match=r"\[2\] .*leads through a link"):
        hosts.sync(write(project, {"data/file": ""}))
    for path in ["../escaped", f"{outside}/escaped"]:
        manifest = {
            "root": "/x",
            "name": "x",
            "is_partial": False,
            "files": [{"path": path, "sha256": "", "executable": False}],
        }
        with pytest.raises(tpukernel.CellError, match="not a path inside the folder"):
            hosts._caller(None)("sync.deliver", {}, [json.dumps(manifest).encode(), b"[0]", b""])
    assert not list(outside.iterdir())


def test_a_folder_that_cannot_be_synced_says_why(hosts, tmp_path):
    write(tmp_path, {"ignored/.gitignore": "*", "large/code.py": "", "large/data/weights": ""})
    os.truncate(tmp_path / "large/data/weights", 1 << 30)
    for path, words in {
        "missing": "No such file",
        "large/code.py": "is not a folder",
        "ignored": "has no files, other than those that are ignored",
        "large": r"`data` is 1.* GiB, and the limit is 512",
    }.items():
        with pytest.raises(tpukernel.Error, match=f"nothing was synced: .*{words}"):
            hosts.sync(tmp_path / path)


def test_copies_outlive_a_restart_and_go_with_the_slice(user, tmp_path, capsys):
    user.up(2)
    folder = write(tmp_path / "lasting", {"__init__.py": "value = 1"})
    with tpukernel.connect(connection_file=user.connection_file) as hosts:
        hosts.sync(folder)
        copies = copies_of(hosts, "lasting")
        hosts.restart()
        hosts.sync(write(folder, {"__init__.py": "value = 2"}), targets=0)
        hosts.sync(folder)
        hosts.run("import lasting; assert lasting.value == 2")
    assert "[0] lasting: up to date\n[1] lasting: 1 file copied\n" in capsys.readouterr().out
    user("down", "--yes")
    assert not any(copy.exists() for copy in copies)


def test_a_synced_module_still_comes_before_an_installed_one_after_a_restart(user, tmp_path):
    site = write(tmp_path / "site", {"both.py": "value = 'installed'"})
    user.up(1, "--env", f"PYTHONPATH={site}")
    project = write(tmp_path / "project", {"both.py": "value = 'synced'"})
    with tpukernel.connect(connection_file=user.connection_file) as hosts:
        hosts.sync(project)
        hosts.restart()
        assert hosts.run("import both; print(both.value)").text == "[0] synced\n"


def test_the_slices_own_kernel_syncs_too(four, tmp_path):
    folder = write(tmp_path / "direct", {"__init__.py": "value = 7"})
    with Kernel(four, "tpukernel") as kernel:
        kernel.run("pass")  # It may be told of an earlier test's restart.
        assert kernel.run(f"%pxsync {folder}").text == "[0-3] direct: 1 file copied\n"
        assert kernel.run("import direct; direct.value").text == "[0-3] 7\n"


def test_an_alias_that_moves_changes_no_function(hosts, tmp_path):
    source = "def relu(x): return max(x, 0)\ndef double(x): return 2 * x\nact = {}"
    hosts.sync(write(tmp_path, {"aliased.py": source.format("relu")}))
    hosts.run("from aliased import act, relu; import aliased; held = [relu]")
    hosts.sync(write(tmp_path, {"aliased.py": source.format("double")}))
    hosts.run("assert (relu(-3), held[0](-3), aliased.act(-3), act(-3)) == (0, 0, -6, -6)")


def test_imported_constants_take_their_new_values_and_nothing_else_is_lost(hosts, tmp_path, capsys):
    source = "WIDTH = DEPTH = HEADS = {0}\nSHAPE = ({0}, 'a')\nhistory = []"
    hosts.sync(write(tmp_path, {"constants.py": source.format(1)}))
    hosts.run("from constants import *\nfrom constants import WIDTH as renamed, history as log\nlog.append(1)")
    hosts.run("DEPTH = 1")
    hosts.sync(write(tmp_path, {"constants.py": source.format(2).replace(" = HEADS", "")}))
    hosts.run("assert (WIDTH, renamed, SHAPE, DEPTH, HEADS, log) == (2, 2, (2, 'a'), 1, 1, [1])")
    shown = capsys.readouterr().out
    assert "`log` keeps its old value. `from constants import history as log` takes" in shown
    assert "`HEADS` keeps its old value, which `constants` no longer has" in shown and "DEPTH" not in shown


ENUMS = """import enum
class Mode(enum.Enum):
    {added}
    A = enum.auto()
    name = enum.auto()
    def version(self): return {n}
class Level(enum.IntEnum): LOW, HIGH = 0, {n}
class Access(enum.Flag): READ, WRITE, RUN = 1, 2, 4
class Outer:
    class Inner(str, enum.Enum): X = 'x'
DEFAULT = Mode.A
"""


def test_enum_members_from_before_a_reload_equal_the_new_ones(hosts, tmp_path, capsys):
    def sync(n, added="", then=""):
        hosts.sync(write(tmp_path, {"modes.py": ENUMS.format(n=n, added=added) + then}))

    members = "(m.Mode.A, m.Mode['name'], m.DEFAULT, m.Level.LOW, m.Access.READ | m.Access.RUN, m.Outer.Inner.X)"
    check = f"assert all(a is b for a, b in zip(held, {members})) and m.Mode(held[0].value) is held[0]\n"
    check += "assert isinstance(held[0], m.Mode) and list(m.Mode)[-2] is held[0] and held[0].version() == {}"
    sync(1)
    hosts.run(f"import modes as m; held = {members}")
    with pytest.raises(tpukernel.CellError, match="division"):
        sync(2, "B = enum.auto()", "1 / 0")
    hosts.run(check.format(1))
    for n in (2, 3):
        sync(n, "B = enum.auto()")
        hosts.run(check.format(n))
    warnings = [line for line in capsys.readouterr().err.splitlines() if "Warning" in line]
    assert len(warnings) == 2 and all("holds `modes.Level.HIGH` from before" in line for line in warnings)


def test_closures_take_the_new_code_and_what_cannot_is_named(hosts, tmp_path, capsys):
    source = (
        "import enum\nMode = enum.Enum('Mode', 'A')\n"
        "class Base:\n    def f(self): return 1\nclass Child(Base):\n    def f(self): return {method}\n"
        "def scale(k): return lambda: k\nrate = scale({n})\n"
        "def bare(f): return lambda: f()\n@bare\ndef decorated(): return {n}\n"
    )
    hosts.sync(write(tmp_path, {"tricky.py": source.format(method="2", n=1)}))
    hosts.run("from tricky import *; child, held = Child(), [rate, decorated]")
    hosts.sync(write(tmp_path, {"tricky.py": source.format(method="super().f() + 10", n=2)}))
    hosts.run("assert [child.f(), Child().f(), *(f() for f in [rate, decorated, *held])] == [11, 11, 2, 2, 2, 2]")
    warned = capsys.readouterr().err
    assert "holds `tricky.Mode.A` from before" in warned and "`tricky.Child` has its new code, but" in warned


def test_in_a_repository_git_says_what_is_copied(hosts, tmp_path):
    def git(*words, folder=tmp_path):
        subprocess.run(["git", "-C", folder, *words], check=True, capture_output=True)

    kept = {"by_git/__init__.py": "", "by_git/data/tracked.py": "", "by_git/a": "", "by_git/inner/own.py": ""}
    left = {"by_git/data/new.py": "", "by_git/{a,b}": "", "by_git/inner/x.tmp": "", "by_git/listed.py": ""}
    rules = {".gitignore": "data/\n{a,b}\n", ".ignore": "listed.py", "by_git/inner/.git/info/exclude": "*.tmp"}
    write(tmp_path, {**kept, **left, **rules, "elsewhere/linked.py": "", "by_git/deleted.py": ""})
    (tmp_path / "by_git/link").symlink_to("../elsewhere")
    git("init")
    git("init", folder=tmp_path / "by_git/inner")
    git("add", "--force", "by_git/data/tracked.py", "by_git/listed.py", "by_git/deleted.py")
    (tmp_path / "by_git/deleted.py").unlink()
    hosts.sync(tmp_path / "by_git")
    expected = {path.removeprefix("by_git/") for path in kept} | {"link/linked.py"}
    assert files_in(copies_of(hosts, "by_git")[0]) == expected
    hosts.sync(write(tmp_path / "data/ignored_whole", {"__init__.py": ""}))
    hosts.run("import ignored_whole")


def test_large_files_stream_and_one_that_changes_meanwhile_fails_the_sync(user, tmp_path):
    user.up(2)
    content = bytes(range(251)) * 400_000
    folder = write(tmp_path / "streamed", {"__init__.py": "", "z.txt": "first"})
    (folder / "large.bin").write_bytes(content)
    link = FlakyLink(user.connection_file, tmp_path / "laptop.json")
    with ThreadPoolExecutor(1) as pool, link, tpukernel.connect(connection_file=link.file) as hosts:
        link.bytes_per_second = 1 << 20
        sync = pool.submit(hosts.sync, folder)
        link.wait_for_traffic(500_000)
        (folder / "z.txt").write_text("later")
        link.bytes_per_second = None
        assert "nothing was synced: z.txt changed while it was being sent" in str(sync.exception(120))
        hosts.sync(folder)
        for copy in copies_of(hosts, "streamed"):
            assert (copy / "large.bin").read_bytes() == content and (copy / "z.txt").read_text() == "later"

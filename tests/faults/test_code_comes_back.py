"""Synced folders and `%pip`'s packages on a host that was replaced, and the modules beside a script."""

import base64
import functools
import http.server
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pip
import pytest
from process_faults import end
from tiny_wheel import write_wheel


def replace_all(user):
    end(*[host["engine_pid"] for host in user.status()["hosts"]])
    return user("up", "--no-notebook")


def test_synced_folders_are_there_for_init_and_for_commands(user, tmp_path):
    (package := tmp_path / "model").mkdir()
    for name in ("__init__", "gone"):
        (package / f"{name}.py").write_text("SIZE = 1")
    (user.folder / "init.py").write_text("import importlib.util\nfound = bool(importlib.util.find_spec('model'))")
    user.up(2, "--init", "init.py")
    user("sync", package)
    (package / "__init__.py").write_text("SIZE = 2")
    (package / "gone.py").unlink()
    user("sync", package)
    for _ in range(2):
        replace_all(user)
        code = "import model, importlib.util; print(model.SIZE, importlib.util.find_spec('model.gone'))"
        assert (
            user.run(f"assert found; {code}").stdout
            == user("run", "--", "python", "-c", code).stdout
            == "[0-1] 2 None\n"
        )
    (package / "__init__.py").write_text("SIZE = 3")
    user("sync", package)
    assert user.run(code).stdout == "[0-1] 3 None\n"


def test_a_script_imports_the_modules_beside_it_as_they_are_now(user, tmp_path):
    files = {
        "train.py": "import json, model\nfrom layers.dense import width\nprint(model.SIZE, width)",
        "model.py": "from settings import SIZE",
        "settings.py": "SIZE = 1",
        "layers/dense.py": "width = 8",
        "layers/weights.bin": "",
        "unused.py": "",
    }
    for name, text in files.items():
        (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "code" / name).write_text(text)
    user.up(2)
    for size in (1, 2):
        (tmp_path / "code/settings.py").write_text(f"SIZE = {size}")
        done = user("run", tmp_path / "code/train.py")
        assert (done.stdout, done.stderr) == (f"[0-1] {size} 8\n", "")
    sent = user.run(
        "import pathlib; print(*sorted(file.name for file in pathlib.Path(model.__file__).parent.rglob('*.*')))"
    )
    assert sent.stdout == "[0-1] dense.py model.py settings.py\n"
    user("sync", tmp_path / "code")
    user("run", tmp_path / "code/train.py")
    user.run("import unused")


class BehindALogin(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        is_known = self.headers["Authorization"] == "Basic " + base64.b64encode(b"me:secret").decode()
        super().do_GET() if is_known else self.send_error(401)


@pytest.fixture
def private_server(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(BehindALogin, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://me:secret@127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_host_with_a_new_disk_gets_the_same_versions_of_what_pip_installed(user, tmp_path, private_server):
    environment, wheels = tmp_path / "environment", tmp_path / "wheels"

    def new_disk():
        shutil.rmtree(environment, ignore_errors=True)
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
        (packages,) = environment.glob("lib/*/site-packages")
        folders = dict.fromkeys([str(Path(pip.__file__).parents[1]), *filter(None, sys.path)])
        (packages / "outer.pth").write_text("\n".join(folders))

    wheels.mkdir()
    write_wheel(wheels, "tiny")
    new_disk()
    (user.folder / "init.py").write_text("pass")
    user.up(1, "--python", environment / "bin" / "python", "--init", "init.py")
    user.run(f"%pip install --no-index --find-links={wheels} tiny")
    user.run(f"%pip install --no-index {private_server}/{write_wheel(tmp_path, 'private').name}")
    write_wheel(wheels, "tiny", version=2)
    new_disk()
    replace_all(user)
    assert user.run("from importlib.metadata import version; print(version('tiny'))").stdout == "[0] 1\n"
    user.run("import private")

    shutil.rmtree(wheels)
    new_disk()
    replace_all(user)
    assert "lacks packages that `%pip` had installed" in user.run("pass").stderr

"""The JupyterLab that `tpukernel up` starts, in a real browser, on sixteen hosts."""

import os
import re
from pathlib import Path

import lab_page
import pytest
from local_slice import User, until_file, wait_for
from playwright.sync_api import expect, sync_playwright

TRAIN = """\
from tqdm.auto import tqdm

for step in tqdm(range(1000), desc="train"):
    train_step()"""


@pytest.fixture(scope="module")
def _lab(tmp_path_factory):
    screenshots = Path(os.environ.get("SCREENSHOTS") or tmp_path_factory.mktemp("screenshots"))
    with User(tmp_path_factory.mktemp("lab")) as user, sync_playwright() as playwright:
        lab_page.configure(user)
        # Left to itself, tqdm may skip the step at which the test holds the bar.
        user("up", "--local", "--slice", "v5litepod-64", "--env", "TQDM_MINITERS=1")
        user.run("import os, time\nrank = int(os.environ['TPUKERNEL_RANK'])")
        with lab_page.launch(playwright) as browser:
            yield lab_page.Lab(browser.new_page(viewport={"width": 900, "height": 790}), user, screenshots)


@pytest.fixture
def lab(_lab, request):
    yield _lab
    _lab.screenshot(request.node.name)
    _lab.user("interrupt", code=None)
    _lab.close_all()


def test_folded_output_one_moving_bar_and_an_interrupt(lab):
    steps = lab.user.folder / "steps"
    steps.write_text("")
    lab.user.run(
        "taken = 0\ndef train_step():\n    global taken\n    taken += 1\n"
        f"    while taken > os.path.getsize({str(steps)!r}): time.sleep(0.1)\n"
        "    time.sleep(0.002 if taken % 200 else 0.11)"
    )
    lab.open("train.ipynb", "tpukernel")
    expect(lab.run('print(f"read {500 + rank} files")')).to_contain_text("[0-15] read {500..515, highest on rank 15}")
    output = lab.run('print("ready")\nprint(f"shard {chr(65 + rank)} loaded")')
    expect(output).to_contain_text("[0-15] ready")
    expect(output.get_by_text("[3] shard D loaded")).to_be_visible()
    hidden = output.get_by_text("[15] shard P loaded")
    expect(hidden).to_be_hidden()
    for is_visible in (True, False):
        output.get_by_text("12 more lines from ranks 4-15").click()
        expect(hidden).to_be_visible(visible=is_visible)
    expect(lab.run("%pxstatus")).to_contain_text("16 hosts: 16 idle")

    bar = lab.start(TRAIN)
    for done in (200, 600):
        steps.write_text("." * done)
        expect(bar).to_have_text(re.compile(rf"^\s*\[0-15\] train: +{done // 10}%\|[^\n]*\s*$"), use_inner_text=True)
    lab.screenshot("light")
    lab.command("apputils:change-theme", theme="JupyterLab Dark")
    expect(lab.page.locator("body")).to_have_attribute("data-jp-theme-name", "JupyterLab Dark")
    expect(lab.page.locator("#jupyterlab-splash")).to_have_count(0)
    lab.screenshot("dark")

    lab.notebook.locator("[data-command='notebook:interrupt-kernel'], [data-command='kernelmenu:interrupt']").click()
    expect(bar).to_contain_text("KeyboardInterrupt")
    lab.finish()
    assert bar.inner_text().count("train:") == 1


@pytest.mark.parametrize(("kernel", "header"), [("tpukernel", ""), ("python3", "%%px\n")], ids=["kernel", "px"])
def test_completion_a_flood_widgets_and_input(lab, kernel, header):
    lab.open(f"{kernel}.ipynb", kernel)
    lab.run("%load_ext tpukernel")
    lab.run(f"{header}only_on_the_hosts = 1")
    cell = lab.type(f"{header}only_on_t")
    lab.page.keyboard.press("Tab")
    expect(lab.page.locator(".jp-Completer-item:visible")).to_contain_text(["only_on_the_hosts"])
    lab.page.keyboard.press("Enter")
    expect(cell.locator(".cm-content")).to_contain_text("only_on_the_hosts")

    # It has an end, because here the hosts take their CPU from the browser.
    flood = lab.start(
        f"{header}for _ in range(2000): print('flood', rank, time.time_ns(), 'x' * 2000); time.sleep(0.002)\n"
        "time.sleep(1e6)"
    )
    expect(flood).to_contain_text("lines not shown")
    lab.command("notebook:interrupt-kernel")
    lab.finish()
    expect(flood).to_contain_text("KeyboardInterrupt")
    expect(flood).not_to_contain_text("IOPub")
    lab.command("notebook:clear-all-cell-outputs")

    hostile = "<img src=x onerror=alert(1)>"
    output = lab.run(f"{header}print(chr(65 + rank), '{hostile}')")
    expect(output).to_contain_text(f"[15] P {hostile}")
    expect(output.locator("img")).to_have_count(0)

    output = lab.run(
        "%%px -t 2-3\nimport ipywidgets\n@ipywidgets.interact(word='hi')\ndef shout(word): print(word.upper())"
    )
    expect(output).to_contain_text("HI")
    output.locator("input").fill("from the browser")
    expect(output).to_contain_text("FROM THE BROWSER")

    output = lab.start("%%px -t 5\nprint('hello', input('Name? '))")
    output.locator(".jp-Stdin-input").fill("Ada")
    lab.page.keyboard.press("Enter")
    expect(output).to_contain_text("[5] hello Ada")
    lab.finish()


def test_floods_of_displays_and_of_colours_all_arrive(lab):
    lab.open("floods.ipynb", "tpukernel")
    table = "display({'text/html': f'<b>{rank}.{step}</b>', 'text/plain': '<HTML>'}, raw=True)"
    output = lab.run(f"for step in range(40): {table}; time.sleep(0.02 + 0.003 * rank)")
    output.get_by_text("Show more outputs").click()  # JupyterLab draws only the first 50 of any cell.
    expect(output.locator("b")).to_have_count(640)
    assert sorted(output.locator("b").all_text_contents()) == sorted(f"{r}.{s}" for r in range(16) for s in range(40))
    expect(output).not_to_contain_text("IOPub")
    lab.command("notebook:clear-all-cell-outputs")

    # Each line is 5,000 bytes, and 10,000 as JSON.
    lab.user.run("for line in range(450): print('\\x1b[0m' * 1000 + 'x' * 990, line)", "-t", "0")
    output = lab.run("%pxlog 0")
    assert re.findall(r"x (\d+)", output.inner_text()) == [str(line) for line in range(450)]
    lab.command("notebook:clear-all-cell-outputs")


@pytest.mark.parametrize(("kernel", "header"), [("tpukernel", ""), ("python3", "%%px\n")], ids=["kernel", "px"])
def test_a_run_all_goes_on_while_its_tab_is_closed(lab, kernel, header, tmp_path):
    long = f"{header}print('begun')\n{until_file(tmp_path / 'a')}print('missed')\n{until_file(tmp_path / 'b')}"
    cells = ["%load_ext tpukernel", long, f"%pxlog 0 --save {tmp_path}/log", f"{header}1 / 0", f"{header}'skipped'", ""]
    lab.open(f"long-{kernel}.ipynb", kernel, cells)
    lab.command("notebook:run-all-cells", wait=False)
    expect(lab.notebook).to_contain_text("[0-15] begun")
    lab.reopen(f"long-{kernel}.ipynb")
    (tmp_path / "a").touch()
    if kernel == "tpukernel":
        attached = lab.start("%pxattach")
        expect(attached).to_contain_text("[0-15] missed")
    (tmp_path / "b").touch()
    lab.wait_for_kernel()
    wait_for(lambda: "error" in lab.user("logs", "--list").stdout.splitlines()[-1], "the cell that fails")
    assert (tmp_path / "log").read_text() == "begun\nmissed\n"

    attached = lab.run("%pxattach")
    expect(attached).to_contain_text("ZeroDivisionError")
    (step,) = re.findall(r"%pxattach --cell \d+", attached.inner_text())
    expect(lab.run(step)).to_contain_text("[0-15] missed")


def test_cells_that_run_all_skipped_stay_unnumbered(lab):
    lab.open("skipped.ipynb", "tpukernel", ["1 / 0", "'skipped'"])
    lab.command("notebook:run-all-cells", wait=False)
    expect(lab.notebook.locator(".jp-InputPrompt")).to_have_text(["[1]:", "[ ]:"])


def test_pictures_are_drawn_and_stay_in_a_notebook_that_is_not_trusted(lab):
    lab.open("pictures.ipynb", "tpukernel")
    lab.run("%%px --plot loss\nimport numpy as np\nfor step in range(1000): loss = rank / (step + 1)")
    expect(lab.run("%pxshow np.arange(64.0).reshape(8, 8)")).to_contain_text("min 0, max 63, mean 31.5")
    drawn = "[...document.querySelectorAll('.jp-Cell-outputArea img')].filter(image => image.naturalWidth).length == 3"
    lab.page.wait_for_function(drawn)
    lab.command("docmanager:save")
    lab.close_all()
    # Jupyter trusts only what it has signed, to the letter.
    saved = (lab.user.folder / "pictures.ipynb").read_text()
    (lab.user.folder / "from-a-colleague.ipynb").write_text(saved.replace("import numpy", "import  numpy"))
    lab.command("docmanager:open", path="from-a-colleague.ipynb")
    lab.page.wait_for_function(drawn)
    assert not lab.page.evaluate("jupyterapp.shell.currentWidget.model.cells.get(1).trusted")

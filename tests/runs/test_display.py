"""Progress as a log file, a terminal and a notebook receive it."""

import contextlib
import os
import pty
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from traitlets.config import Config

HALFWAY = """
from unittest import mock
from bellmax.runs.display import Display

with Display("Title", total=2000, shown=True) as display:
    with mock.patch("bellmax.runs.display.time", monotonic=lambda: float("inf")):
        display.update(1000, {"return": 12.5})
    display.say("Done")
"""
LINE = "1,000 steps  return 12.5"


def test_a_log_file_gets_plain_lines():
    log = subprocess.run([sys.executable, "-c", HALFWAY], capture_output=True, text=True, check=True, env={}).stderr
    assert log == f"Title\n 50%  {LINE}\nDone\n"


def in_a_terminal(script, stdout=None):
    screen, device = pty.openpty()
    variables = {"TERM": "xterm", "LANG": "C.UTF-8"}
    subprocess.run([sys.executable, "-c", script], stdout=stdout or device, stderr=device, check=True, env=variables)
    os.close(device)
    shown = b""
    with contextlib.suppress(OSError):
        while part := os.read(screen, 2**16):
            shown += part
    os.close(screen)
    return shown.decode()


def test_a_terminal_gets_a_bar_and_its_cursor_back():
    shown = in_a_terminal(HALFWAY)
    assert "━" in shown and LINE in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")


def test_prints_reach_the_file_that_they_were_sent_to():
    with Path("out.txt").open("w") as file:
        shown = in_a_terminal(HALFWAY + "    print('mine')", file)
    assert Path("out.txt").read_text() == "mine\n" and "mine" not in shown


@pytest.mark.parametrize("options", ["", "end=''", "end='', flush=True", "end='', flush=True, file=sys.stderr"])
def test_prints_beside_the_bar_stay_as_they_are(options):
    text = "[/data/map.xml] [bold] :100:\t" + "wide " * 30
    script = f"import sys\n{HALFWAY}    print({text!r}, {options})\n    display.say(':100: [/end]')"
    assert f"{text}\r\n:100: [/end]\r\n" in in_a_terminal(script)


def test_a_notebook_gets_one_bar_that_changes_in_place():
    updates = []

    class Watched(nbclient.NotebookClient):
        def process_message(self, message, *more):
            if message["msg_type"] == "update_display_data":
                updates.append(message["content"]["data"].get("text/html", ""))
            return super().process_message(message, *more)

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(HALFWAY)])
    Watched(notebook, config=Config(KernelManager={"transport": "ipc"})).execute()
    assert "━" in updates[0] and LINE in updates[0]
    assert [output.data["text/plain"] for output in notebook.cells[0].outputs] == ["Title\n", "", "Done\n"]

"""Progress as a log file, a terminal and a notebook receive it."""

import os
import pty
import subprocess
import sys

import nbclient
import nbformat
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


def test_a_terminal_gets_a_bar_and_its_cursor_back():
    screen, device = pty.openpty()
    subprocess.run([sys.executable, "-c", HALFWAY], stderr=device, check=True, env={"TERM": "xterm", "LANG": "C.UTF-8"})
    shown = os.read(screen, 2**16).decode()
    os.close(screen)
    os.close(device)
    assert "━" in shown and LINE in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")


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

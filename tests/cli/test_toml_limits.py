from pathlib import Path

import pytest

import bellmax as bx
from bellmax.cli import main
from bellmax.storage.folder import read_table, write_table

LONG_KEY = ".".join("a" * 40_000)
DEEP = "more than 64 levels"
VALUES = {
    "arrays": ("[" * 1000 + "]" * 1000, DEEP),
    "tables": ("{a=" * 1000 + "1" + "}" * 1000, DEEP),
    "never closed": ("[" * 100_000, DEEP),
    "key": (f"{{{LONG_KEY} = 1}}", DEEP),
    "quoted key": ("{" + " . ".join(['"="'] * 40_000) + " = 1}", DEEP),
    "keys in tables": (("{" + "a." * 50 + "a=") * 50 + "1" + "}" * 50, DEEP),
    "digits": ("9" * 5000, "more than 4,300 digits"),
    "hexadecimal digits": ("0x" + "f" * 5000, "more than 4,300 digits"),
}
FILES = {name: (f"x = {text}", limit) for name, (text, limit) in VALUES.items()}
FILES |= {"bare key": (f"{LONG_KEY} = 1", DEEP), "heading": (f"[{LONG_KEY}]", DEEP), "no value": (LONG_KEY, DEEP)}


def refusal(capsys, *words):
    assert main(["train", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert len(line) < 300
    return line


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit_gets_one_line(name, capsys):
    text, limit = FILES[name]
    Path("c.toml").write_text(text)
    line = refusal(capsys, "--config", "c.toml")
    assert "c.toml" in line and limit in line


@pytest.mark.parametrize("name", VALUES)
@pytest.mark.parametrize(("flag", "start"), [("--steps", ""), ("--env.args", "x=")])
def test_a_flag_past_a_limit_gets_one_line(name, flag, start, capsys):
    text, limit = VALUES[name]
    line = refusal(capsys, "ppo", "CartPole-v1", flag, start + text)
    assert flag in line and limit in line


def test_a_flag_of_many_parts_gets_one_line(capsys):
    assert "Unknown argument" in refusal(capsys, "ppo", "CartPole-v1", f"--{LONG_KEY}=1")


def test_brackets_and_dots_in_texts_comments_and_numbers_do_not_count():
    noise = "[{." * 100
    lines = [f"# {noise}", f'a = "\\"{noise}"', f"b = '{noise}'", f'c = """\n"{noise}""""', f"d = '''\n'{noise}'''"]
    lines += [f"e = {[[0.5]] * 100}", f"f = {'[' * 64}{']' * 64}"]
    Path("c.toml").write_text("\n".join(lines))
    assert list(read_table(Path("c.toml"))) == list("abcdef")


def test_settings_that_cannot_be_read_back_get_a_warning_when_written():
    with pytest.warns(bx.BellmaxWarning, match="larger than 1,048,576 bytes.*cannot be resumed"):
        write_table(Path("c.toml"), {"env": {"args": {"map": "#" * 2**20}}})

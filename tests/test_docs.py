"""The examples, and every Python block of the manual, run."""

import itertools
import re
import runpy
from pathlib import Path

import pytest

import bellmax as bx
import bellmax.agents
import bellmax.envs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def here(paths):
    """Without those that start Ray or a tracker, which on_ray.py runs."""
    return [path for path in paths if path.name not in ("scaling.md", "tracking.md", "three_programs.py")]


def unattended(scripts):
    return [script for script in scripts if "input(" not in script.read_text()]


def python_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.parametrize("script", unattended(here(sorted(ROOT.glob("examples/*.py")))), ids=lambda path: path.stem)
def test_example(script, capsys, optimized):
    runpy.run_path(str(script), run_name="__main__")  # Each asserts what it has learned.
    assert capsys.readouterr().out


@pytest.mark.thorough
@pytest.mark.long
def test_a_person_can_play_connect_four(capsys, monkeypatch, optimized):
    answers = itertools.cycle(["nine", *"1234567"])
    monkeypatch.setattr("builtins.input", lambda _: next(answers))
    runpy.run_path(str(ROOT / "examples/connect_four.py"))["main"](["--steps", "1"])
    assert re.search(r"Type one of 1, 2.*X.*O.*(It wins|You win|A draw)\.\n$", capsys.readouterr().out, re.DOTALL)


@pytest.mark.thorough
@pytest.mark.every_case
@pytest.mark.parametrize("page", here(filter(python_of, PAGES)), ids=lambda path: path.stem)
def test_page(page):
    Path("page.py").write_text(python_of(page))
    assert runpy.run_path("page.py", run_name="__main__")["bx"] is bx


@pytest.mark.thorough
def test_an_agent_written_for_the_first_release_still_learns(optimized):
    run = runpy.run_path(str(ROOT / "tests/munchausen.py"), run_name="__main__")["run"]  # It asserts its score.
    run.policy.export("policy.stablehlo")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([\w./-]+)[)#]", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("package", [bx, bellmax.agents, bellmax.envs])
def test_every_public_name_exists_and_is_in_the_manual(package):
    manual = "".join(page.read_text() for page in PAGES)
    for name in package.__all__:
        assert getattr(package, name).__doc__ and re.search(rf"[`.]{name}\b", manual), name

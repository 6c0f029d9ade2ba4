import json
import subprocess
import sys
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
from environments import Counter, Scripted
from helpers import learner_and_actor, read_rows

import bellmax as bx
from bellmax.agents.catalog import AGENTS
from bellmax.cli import main, plot
from bellmax.learning.setup import final_agent
from bellmax.runs import presets
from bellmax.runs.experiment import Experiment
from bellmax.settings.schema import hints
from bellmax.storage.folder import RunFolder, read_table, write_table

QUICK = "--steps 1e2 --num-envs 2 --rollout-steps 16 --epochs 2 --network.hidden 16"
TOML = """# Expérience
agent = "dqn"
env = "CartPole-v1"
steps = 1e6
learning-rate = { start = 1e-3, end = 1e-5 }

[network]
hidden = [32, 32]
"""


@pytest.fixture
def command(capsys):
    def run(line):
        try:
            code = main(line.split())
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def plan_of(command, monkeypatch):
    def plan(line):
        plans = []
        monkeypatch.setattr("bellmax.cli.train.run", lambda plan, resume: plans.append(plan))
        assert command(line) == (0, "", "")
        return plans[0]

    return plan


def test_a_matching_preset_is_named_and_flags_override_it(command, plan_of, monkeypatch):
    assert plan_of("train sac Pendulum-v1 --preset none").agent == bx.SAC()
    assert plan_of("train ppo Hopper-v5 --preset ppo-2017 --epochs 3").agent.batch_size == 64
    plans = []
    monkeypatch.setattr("bellmax.cli.train.run", lambda plan, resume: plans.append(plan))
    assert (
        "Using the preset sac-HalfCheetah-v5" in command("train sac HalfCheetah-v5 --steps 7 --network.memory gru")[2]
    )
    assert (plans[0].steps, plans[0].agent.network.memory, plans[0].agent.network.hidden) == (7, "gru", (256, 256))
    assert "Using the preset dqn-ALE" in command("train dqn ALE/Pong-v5")[2]
    assert "Did you mean 'ppo-2017'" in command("train ppo Hopper-v5 --preset ppo-2071")[2]


@pytest.mark.parametrize("name", presets.names())
def test_every_preset_loads_and_is_named_after_its_task(name):
    table = presets.table(name)
    assert "env" not in table or presets.matching(table["agent"], table["env"]["make"]) == name
    assert bx.preset(name, env="Other-v0", network={"frames": 3})["agent"].network.frames == 3


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:The environment gave other results")  # PyBullet's Minitaur ignores its seed.
@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("examples/tutorials/*")), ids=lambda p: p.stem)
def test_a_tutorial_starts(path, command):
    if "minitaur" in path.stem:
        pytest.importorskip("pybullet")
    smaller = "--network.hidden 8 --evaluate.episodes 1" + " --rollout-steps 8" * ("ppo" in path.stem)
    assert command(f"train --config {path} --steps 1 --workers 0 {smaller}")[0] == 0


@pytest.mark.parametrize("kind", AGENTS)
def test_every_setting_that_is_true_or_false_is_a_switch(kind, plan_of):
    usual = final_agent(AGENTS[kind]())
    for name in (name for name in hints(type(usual)) if isinstance(getattr(usual, name), bool)):
        assert getattr(plan_of(f"train {kind} X --no-{name}").agent, name) is False


def test_actors_and_wrappers_as_flags(plan_of):
    plan = plan_of("train dqn Taxi-v4 --actors.epsilons ape-x --actors 2 --env.wrappers TimeLimit(5) ClipReward(0,1)")
    assert plan.actors == bx.Actors(2, epsilons="ape-x")
    assert plan.env.wrappers == ("TimeLimit(5)", "ClipReward(0,1)")
    write_table(Path("again.toml"), plan.to_table())
    assert plan_of("train --config again.toml").to_table() == plan.to_table()


@pytest.mark.thorough
def test_seeds_plot_and_record(command):
    code, out, _ = command(f"train ppo CartPole-v1 {QUICK} --seeds 3 10 --run-dir both --workers 0")
    result = json.loads(command("eval both --json")[1])
    scores = [result["seeds"][name]["mean_return"] for name in ("seed-3", "seed-10")]
    assert code == 0 and f"Mean over 2 seeds: {np.mean(scores):,.5g}" in out
    margin = 12.7062047 * np.ptp(scores) / 2
    assert result["interval"] == pytest.approx([np.mean(scores) - margin, np.mean(scores) + margin], abs=1e-4)
    assert "already has" in command(f"train ppo CartPole-v1 {QUICK} --seeds 3 10 --run-dir both --resume")[2]

    assert command("plot both both/seed-3 --metrics return kl --out c.svg")[0] == 0
    assert "both (2 seeds)" in Path("c.svg").read_text()
    command("train linucb CartPole-v1 --steps 50 --run-dir bandit --workers 0")
    assert "bandit logs no 'kl'" in command("plot bandit both --metrics return kl --points 3")[1]
    assert "Did you mean 'return'" in command("plot both --metrics retrun")[2]

    assert command("record both/seed-3 --max-episode-steps 6 --out play.gif")[0] == 0
    frames = imageio.mimread("play.gif")
    assert len(frames) > 1 and frames[0].shape[:2] == (400, 600)
    assert "such as both/seed-10" in command("export both")[2]
    assert (
        "Mean over 2 seeds" in command("resume both --steps 200")[1]
        and read_rows(Path("both/seed-10"))[-1]["steps"] >= 200
    )
    write_table(Path("bandit/config.toml"), read_table(Path("bandit/config.toml")) | {"steps": 100})
    assert "unfinished, at 5" in command("eval bandit")[1]
    assert "cannot draw itself" in command("record both --env bellmax.envs:CartPole")[2]


class Drawn(Counter):
    metadata = {"render_fps": 4}

    def render(self):
        return np.full((241, 241, 3), 50 * self.count, np.uint8)


def test_a_film_shows_every_step_and_holds_the_ending(command):
    learner_and_actor(bx.LinUCB(), Drawn)[0].policy.save("p.policy")
    assert command("record p.policy --env test_cli:Drawn --out play.mp4")[0] == 0
    frames = np.array(imageio.mimread("play.mp4"))
    assert frames.shape[1:3] == (242, 242) and np.round(frames.mean((1, 2, 3)) / 50).tolist() == [0, 1, 2, 3, 4, 4]


def test_curves_share_their_steps():
    for name, steps in (("a", range(10, 1001, 10)), ("b", range(7, 800, 7))):
        Path(name).mkdir()
        Path(name, "metrics.jsonl").write_text("".join(json.dumps({"steps": n, "x": 2 * n}) + "\n" for n in steps))
    steps, values = plot.curves([RunFolder(Path(name)).rows() for name in "ab"], "x")
    assert (steps[0], steps[-1]) == (10, 798)
    np.testing.assert_allclose(values[:, 1:-1], 2 * np.stack([steps, steps])[:, 1:-1])


def test_train_eval_resume_and_export(command):
    code, out, err = command(f"train ppo environments:Counter {QUICK} --env.args length=3 --evaluate.every 50")
    (folder,) = Path("runs").iterdir()
    assert code == 0 and f"bellmax eval {folder}" in out and "Time: start-up" in err
    result = json.loads(command(f"eval {folder} --episodes 5 --json")[1].splitlines()[-1])
    assert (result["mean_return"], result["episodes"]) == (3, 5)
    assert "mean return 6" in command(f"eval {folder}/best.policy --env.args length=6")[1]
    assert "Trained to 2" in command(f"resume {folder} --steps 200")[2]
    assert "observation: float32[batch, 1]" in command(f"export {folder} --out p.stablehlo")[1]
    assert command(f"train --config {folder}/config.toml")[0] == 0
    assert len(list(Path("runs").iterdir())) == 2
    assert "does not fit the policy" in command(f"eval {folder} --env CartPole-v1")[2]


def test_flags_override_the_file(plan_of):
    Path("a.toml").write_text(TOML)
    plan = plan_of(
        "train --config a.toml --network.memory lstm --replay.prioritized "
        "--no-double --learning-rate.end 0 --max_grad_norm none"
    )
    network, rate = bx.Network(hidden=(32, 32), memory="lstm"), bx.Schedule(start=1e-3)
    assert plan.agent == bx.DQN(network=network, double=False, learning_rate=rate, max_grad_norm=None)
    assert (plan.steps, plan.workers, plan.replay) == (10**6, "auto", bx.Replay(prioritized=True))
    plan = plan_of(
        "train ppo X --network.hidden 8,4 --initial-log-std -1e-1 --env.args a=None b=none c=[1,2] --run-dir 7"
    )
    assert (plan.agent.network.hidden, plan.agent.initial_log_std, plan.run_dir) == ((8, 4), -0.1, Path("7"))
    assert plan.env.args == {"a": None, "b": "none", "c": [1, 2]}


@pytest.mark.parametrize(
    ("flags", "schedule"),
    [
        ("--epsilon.start 0.5", bx.Schedule(start=0.5, end=0.05, steps=10_000)),
        ("--epsilon.share 0.5", bx.Schedule(start=1, end=0.05, share=0.5)),
        ("--preset dqn-ALE --epsilon.share 0.5", bx.Schedule(start=1, end=0.01, share=0.5)),
        ("--epsilon.start 0.5 --epsilon.end 0.1", bx.Schedule(start=0.5, end=0.1)),
    ],
)
def test_flags_adjust_or_replace_a_default_schedule(flags, schedule, plan_of):
    assert plan_of(f"train dqn X {flags}").agent.epsilon == schedule


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_byte_order_mark_and_other_line_ends_read_the_same(line_end):
    Path("plain.toml").write_bytes(TOML.encode())
    Path("other.toml").write_bytes(TOML.replace("\n", line_end).encode("utf-8-sig"))
    assert read_table(Path("other.toml")) == read_table(Path("plain.toml"))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_a_file_in_another_encoding_is_refused_by_its_cause(encoding):
    Path("windows.toml").write_bytes((TOML if encoding == "cp1252" else 'agent = "dqn"').encode(encoding))
    with pytest.raises(bx.BellmaxError, match="Save it as UTF-8"):
        read_table(Path("windows.toml"))


@pytest.mark.parametrize("kind", AGENTS.values())
def test_ten_round_trips_leave_a_configuration_unchanged(kind):
    network, rate = bx.Network(frames=2, hidden=()), bx.Schedule(start=0.1, steps=7)
    options = {"network": network, "learning_rate": rate, "exploration_scale": rate, "max_grad_norm": None}
    agent = kind(**{name: value for name, value in options.items() if name in hints(kind)})
    env = bx.Env(
        "environments:Counter",
        args={"a": None, "b": "none", "c-d": {"e": [0.1, None]}, "f": {(1, 2): (3,)}},
        timeout=None,
    )
    first = plan = Experiment(
        agent=final_agent(agent), env=env, seed=2**40, replay=bx.Replay(), evaluate=bx.Evaluate(5, env=env)
    )
    for _ in range(10):
        write_table(Path("c.toml"), plan.to_table())
        plan = Experiment.from_table(read_table(Path("c.toml")))
    assert plan.to_table() == first.to_table() and vars(plan.agent) == vars(first.agent) and plan.env == first.env


@pytest.mark.parametrize("name", AGENTS)
def test_every_setting_has_a_flag(name, command):
    code, out, _ = command(f"train {name} --help")
    assert code == 0 and all(f"--{setting.replace('_', '-')}" in out for setting in hints(AGENTS[name]))


@pytest.mark.parametrize(
    ("line", "file", "message"),
    [
        ("trian", "", "Did you mean 'train'"),
        ("train", "", "Name the agent"),
        ("train pop CartPole-v1", "", "Did you mean 'ppo'"),
        ("train ppo", "", "No env is named"),
        ("train ppo CartPol-v1", "", "CartPole"),
        ("train ppo CartPole-v1 --gama 0.9", "", "Did you mean '--gamma'"),
        ("train ppo CartPole-v1 --total-timesteps 9", "", "Did you mean '--steps'"),
        ("train ppo environments.py:Counter", "", "Leave out .py"),
        ("train ppo environments:Counter --env.args lenght=2", "", "lenght"),
        ("train ppo CartPole-v1 --steps many", "", "steps must be a whole number"),
        ("train ppo CartPole-v1 --steps", "", "expected one argument"),
        ("train ppo CartPole-v1 --replay.prioritized", "", "on-policy"),
        ("train ppo CartPole-v1 --evaluate.episodes 3", "", "needs a value for 'every'"),
        ("train ppo CartPole-v1 --env.args wings=2", "", "wings"),
        ("train dqn Pendulum-v1", "", "SAC"),
        ("train --config missing.toml", "", "No such file"),
        ("train --config c.toml", "steps = ", "not valid TOML"),
        ("train --config c.toml", "version = 99", "Upgrade"),
        ("train --config c.toml", 'agnet = "ppo"', "Did you mean 'agent'"),
        ("train --config c.toml", f"{TOML}memroy = 'gru'", "Did you mean 'memory'"),
        ("train --config c.toml", f"gama = 1\n{TOML}", "Did you mean 'gamma'"),
        ("train --config c.toml", 'agent = "ppo"\nenv = "<python>"', "was Python code"),
        ("eval nowhere", "", "nowhere"),
        ("resume nowhere", "", "not a run folder"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_no_run(line, file, message, command):
    Path("c.toml").write_text(file)
    code, _, err = command(line)
    assert code == 2 and message in err and err.startswith("error: ")
    assert "Traceback" not in err or "wings" in line
    assert not list(Path().glob("runs/*"))


class Unseeded(Counter):
    def step(self, action):
        import random

        return [2000 + random.random()], *super().step(action)[1:]


def broken():
    return Scripted(lambda observation, *rest: ([1, 2], *rest))


@pytest.mark.parametrize(
    ("env", "code", "phrases"),
    [
        (
            "Taxi-v4",
            0,
            ["choice from 0 to 499", "of 6 choices are legal", "resume exactly", "PPO, REINFORCE, DQN, C51, SAC"],
        ),
        ("bellmax.envs:Pendulum", 0, ["float32[1] from -2 to 2", "compiled", "TD3"]),
        ("test_cli:Unseeded", 0, ["leaves its declared bounds", "gave other results"]),
        ("test_cli:broken", 1, ["Environment 0, step 2: observation must have shape (1,)"]),
    ],
)
def test_check(env, code, phrases, command):
    result = command(f"check {env} --steps 50")
    assert result[0] == code and all(phrase in result[1] for phrase in phrases), result


def test_help_and_importing_load_no_jax():
    script = """import sys, bellmax.cli
bellmax.cli.main(["--help"])
bellmax.make_envs("CartPole-v1")
print("jax" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("False\n")

"""What is reported of the kept keys of info."""

import json

import numpy as np
import pytest
from environments import Counter
from helpers import SMALL
from pettingzoo import ParallelEnv

import bellmax as bx
from bellmax.cli import main

PPO = bx.PPO(network=SMALL, rollout_steps=5, epochs=1)
EXPECTED = {"info": 0, "info_sum": 2, "info_mean": 1 / 3}


class Violations(Counter):
    """Two of its six steps are violations, and the last one is not. A reset's info belongs to no step."""

    def __init__(self):
        super().__init__(length=6)

    def reset(self, **options):
        return super().reset(**options)[0], {"violation": True}

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"violation": self.count % 3 == 1}


class TwoPlants(ParallelEnv):
    metadata = {"name": "two plants"}
    possible_agents = ("north", "south")

    def observation_space(self, agent):
        return Counter.observation_space

    def action_space(self, agent):
        return Counter.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.plant = list(self.possible_agents), Violations()
        return tuple(dict.fromkeys(self.agents, part) for part in self.plant.reset(seed=seed))

    def step(self, actions):
        result = self.plant.step(0)
        self.agents = [] if result[3] else self.agents
        return tuple(dict.fromkeys(self.possible_agents, part) for part in result)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(("make", "workers"), [(Violations, 0), (Violations, 1), (TwoPlants, 0)])
def test_a_key_is_reported_by_its_last_value_its_sum_and_its_mean_also_across_a_resume(make, workers):
    env = bx.Env(make, info=("violation",))
    options = {"num_envs": 2, "workers": workers, "run_dir": "run", "resume": True, "progress": False}
    for steps in (40, 120):
        run = bx.train(PPO, env, steps=steps, triggers=[bx.Evaluate(50, score="info_sum/violation")], **options)
    for name, expected in EXPECTED.items():
        for metric in (f"{name}/violation", f"eval_{name}/violation"):
            logged = [row[metric] for row in run.history if metric in row]
            assert len(logged) > 1 and logged == pytest.approx([expected] * len(logged))
    result = bx.evaluate(run.policy, env, episodes=3)
    found = [each["violation"] for each in (result.info, result.info_sums, result.info_means)]
    np.testing.assert_allclose(found, [[expected] * 3 for expected in EXPECTED.values()], rtol=1e-6)


@pytest.mark.thorough
def test_the_command_line_says_what_each_number_is(capsys):
    bx.train(PPO, bx.Env(Violations, info=("violation",)), steps=20, run_dir="run", progress=False)
    assert main(["eval", "run"]) == 0
    words = "violation is 0.3333 per step, 2 summed over an episode, 0 on an episode's last step"
    assert words in capsys.readouterr().out
    assert main(["eval", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["info_sums"] == {"violation": 2}

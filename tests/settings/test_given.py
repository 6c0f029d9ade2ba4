"""Settings know which of them the user gave."""

import copy
import dataclasses
import pickle

import pytest

import bellmax as bx
from bellmax.settings.given import continuing
from bellmax.settings.tables import to_table

STORED = to_table(bx.DQN(gamma=0.5, n_step=7, network=bx.Network(hidden=(9,), frames=2), epsilon=0.25).resolved())


@pytest.mark.parametrize(
    "passed_on",
    [
        lambda agent: agent,
        copy.deepcopy,
        lambda agent: pickle.loads(pickle.dumps(agent)),
        lambda agent: dataclasses.replace(agent, gamma=0.9),
        lambda agent: bx.DQN(**vars(agent)),
    ],
)
def test_only_what_was_given_stays(passed_on):
    agent = passed_on(bx.DQN(gamma=0.9, batch_size=None, network=bx.Network(hidden=None, frames=3)))
    expected = STORED | {"gamma": 0.9, "network": STORED["network"] | {"frames": 3}}
    assert to_table(continuing(agent.resolved(), STORED)) == expected


def test_a_default_that_is_given_counts_as_given():
    assert continuing(bx.DQN(gamma=0.99), STORED).gamma == 0.99


def test_a_presets_values_are_defaults_and_its_changes_are_given():
    agent = bx.preset("dqn-ALE", env="X", warmup_steps=5, epsilon={"end": 0.02})["agent"]
    agent = continuing(agent, STORED | {"epsilon": to_table(bx.Schedule(start=0.5))})
    assert (agent.network.hidden, agent.target_period, agent.warmup_steps) == ((9,), 100, 5)
    assert agent.epsilon == bx.Schedule(start=0.5, end=0.02)

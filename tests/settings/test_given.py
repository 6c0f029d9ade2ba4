"""Settings know which of them the user gave."""

import copy
import dataclasses
import inspect
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bellmax as bx
from bellmax.agents.catalog import AGENTS
from bellmax.learning.setup import final_agent
from bellmax.settings.resolution import with_stored
from bellmax.settings.schema import default, hints
from bellmax.settings.tables import to_table

STORED = to_table(final_agent(bx.DQN(gamma=0.5, n_step=7, network=bx.Network(hidden=(9,), frames=2), epsilon=0.25)))


@pytest.mark.parametrize(
    "passed_on",
    [
        lambda agent: agent,
        copy.deepcopy,
        lambda agent: pickle.loads(pickle.dumps(agent)),
        lambda agent: dataclasses.replace(agent, gamma=0.9),
    ],
)
def test_only_what_was_given_stays(passed_on):
    agent = passed_on(bx.DQN(gamma=0.9, batch_size=None, network=bx.Network(hidden=None, frames=3)))
    expected = STORED | {"gamma": 0.9, "network": STORED["network"] | {"frames": 3}}
    assert to_table(with_stored(final_agent(agent), STORED)) == expected


def test_a_default_that_is_given_counts_as_given():
    assert with_stored(bx.DQN(gamma=0.99), STORED).gamma == 0.99


def test_a_presets_values_are_defaults_and_its_changes_are_given():
    agent = bx.preset("dqn-ALE", env="X", warmup_steps=5, epsilon={"end": 0.02})["agent"]
    agent = with_stored(agent, STORED | {"epsilon": to_table(bx.Schedule(start=0.5))})
    assert (agent.network.hidden, agent.target_period, agent.warmup_steps) == ((9,), 100, 5)
    assert agent.epsilon == bx.Schedule(start=0.5, end=0.02)


def gamma_of(agent):
    return bx.train(agent, "Pendulum-v1", steps=600, num_envs=1, progress=False).metrics["gamma"]


def test_a_copy_trains_with_the_gamma_that_its_original_would():
    quick = {"epochs": 1, "rollout_steps": 300, "network": bx.Network(hidden=(4,))}
    assert gamma_of(dataclasses.replace(bx.PPO(gamma=0.99), **quick)) == pytest.approx(0.99)
    assert gamma_of(dataclasses.replace(bx.PPO(**quick), gamma=0.99)) == pytest.approx(0.99)
    assert gamma_of(dataclasses.replace(bx.PPO(), **quick)) == pytest.approx(0.975)


@given(st.data())
def test_a_copy_equals_the_agent_that_was_made_with_all_its_settings_at_once(data):
    kind = data.draw(st.sampled_from(list(AGENTS.values())))
    settings = st.lists(st.sampled_from(list(hints(kind)))).map(lambda names: {n: default(kind, n) for n in names})
    first, second = data.draw(settings), data.draw(settings)
    copied = dataclasses.replace(kind(**first), **second)
    assert copied == kind(**first | second) and copied.given_names == {*first, *second}
    assert (copied == kind()) == (repr(copied) == repr(kind())) == (not first and not second)


def test_a_copy_of_a_presets_agent_still_yields_to_a_stored_run():
    agent = dataclasses.replace(bx.preset("dqn-ALE")["agent"], n_step=3)
    assert (with_stored(agent, STORED).target_period, with_stored(agent, STORED).n_step) == (100, 3)


def test_settings_show_their_arguments_and_nothing_else():
    assert list(dataclasses.asdict(bx.PPO())) == list(inspect.signature(bx.PPO).parameters) == list(vars(bx.PPO()))
    assert repr(bx.Evaluate(5, episodes=10)) == "Evaluate(every=5, episodes=10)"

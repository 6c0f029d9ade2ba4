"""Probabilities, values, and the sampled policy."""

import itertools
import json
import re

import jax
import numpy as np
import pytest
import stored
from environments import Counter
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from helpers import SMALL, learner_and_actor, runner, scrambled, small
from numpy.testing import assert_allclose
from tasks import Quiz

import bellmax as bx
from bellmax.agents.catalog import AGENTS
from bellmax.cli import main
from bellmax.data.specs import EnvSpec
from bellmax.learning.setup import Setup, final_agent
from bellmax.learning.updates import update_for
from bellmax.networks.trunk import Inputs
from bellmax.policies import questions

MIXED = Dict([("tool", MultiDiscrete([3, 2], start=[-1, 5])), ("force", Box(10, 20, ())), ("lid", Discrete(2))])
MASK = {"tool": ([1, 0, 1], [1, 1])}
SEEN = np.float32([0.3, -0.5])


def policy_for(agent, action):
    spec = EnvSpec.of(Box(-1, 1, (2,)), action, masked=True)
    return scrambled(
        bx.Learner(agent, spec, replay=bx.Replay(capacity=50) if hasattr(agent, "n_step") else None).policy
    )


def test_a_stored_sampled_policy_draws_with_the_probabilities_that_it_states():
    policy_for(bx.PPO(network=small("gru")), MIXED).sampled().save("sampled.policy")
    policy = bx.load_policy("sampled.policy")
    _, state = policy.act(-SEEN, mask=MASK)
    chances = policy.probabilities(SEEN, state, mask=MASK)
    assert chances["force"] is None and chances["tool"].shape == (2, 3) and chances["lid"].shape == (2,)
    assert chances["tool"][0, 1] == chances["tool"][1, 2] == 0
    assert np.abs(chances["lid"] - policy.probabilities(SEEN, mask=MASK)["lid"]).max() > 1e-3

    count = 20_000
    states = jax.tree.map(lambda leaf: np.repeat(leaf, count, 0), state)
    masks = {"tool": np.tile([1, 0, 1, 1, 1], (count, 1))}
    drawn, _ = policy.act_batch(np.tile(SEEN, (count, 1)), states, mask=masks, seed=0)
    for options, expected in ((drawn["tool"][:, 0] + 1, chances["tool"][0]), (drawn["lid"], chances["lid"])):
        assert_allclose(np.bincount(options, minlength=len(expected)) / count, expected, atol=0.015)
    assert drawn["force"].std() > 0


@pytest.mark.parametrize("path", ["sampled.stablehlo", "sampled.onnx"])
def test_a_sampled_export_takes_its_chance_as_an_input(path):
    policy = policy_for(bx.SAC(network=SMALL), MIXED)
    policy.sampled().export(path)
    call, rng, count = runner(path)[0], np.random.default_rng(0), 20_000
    inputs = {"observation": np.tile(SEEN, (count, 1)), "action_mask": np.tile(np.arange(7) != 1, (count, 1))}
    noise = {"gumbel": np.float32(rng.gumbel(size=(count, 7))), "normal": np.float32(rng.normal(size=(count, 1)))}
    drawn = call(inputs | noise)
    own, _ = policy.sampled().act_batch(inputs["observation"], mask={"tool": inputs["action_mask"][:, :5]}, seed=0)
    chances = policy.probabilities(SEEN, mask=MASK)["tool"][0]
    assert_allclose(np.bincount(drawn["action.tool"][:, 0] + 1, minlength=3) / count, chances, atol=0.015)
    assert_allclose(*(np.quantile(each, [0.2, 0.5, 0.8]) for each in (drawn["action.force"], own["force"])), atol=0.3)
    greedy = call(inputs | jax.tree.map(np.zeros_like, noise))
    assert greedy["action.force"][0] == pytest.approx(policy.act(SEEN, mask=MASK)[0]["force"], abs=1e-4)


def test_an_exploring_policy_still_exports_the_greedy_one():
    learner, _ = learner_and_actor(bx.PPO(network=SMALL), Counter)
    learner.collect_policy.export("policy.stablehlo")
    assert runner("policy.stablehlo")[0]({"observation": np.float32([[1]])})["action"] == learner.policy.act([1])[0]


@pytest.mark.parametrize(
    "agent",
    [
        bx.DQN(network=SMALL, reward_scale=4),
        bx.DQN(network=SMALL, joint=True, reward_scale=4),
        bx.C51(network=SMALL, min_return=-2, max_return=2, reward_scale=4),
    ],
    ids=["summed", "joint", "atoms"],
)
def test_an_options_value_is_that_of_the_best_legal_action_with_it(agent):
    policy, legal = policy_for(agent, MultiDiscrete([3, 2])), np.array([1, 0, 1, 1, 1], bool)
    function = policy._engine.function
    seen, _ = function.preprocessor(SEEN[None, None], np.ones((1, 1), bool), None)
    values = function.model(Inputs(seen, np.ones((1, 1), bool), {}), legal[None, None])
    expected = np.full((2, 3), -np.inf)
    for action in itertools.product([0, 2], [0, 1]):
        value = function.model.expected(values.of(np.array([[action]]))).item() / function.reward_scale
        expected[[0, 1], action] = np.maximum(expected[[0, 1], action], value)
    assert_allclose(policy.values(SEEN, mask=legal), expected, rtol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("agent", [bx.DQN(), bx.LinUCB(exploration_scale=30)], ids=["DQN", "LinUCB"])
def test_values_are_in_the_environments_units(agent):
    def prices():
        return Quiz(action_space=Discrete(2), pay=lambda action, answer: (2e6, 5e6)[action])

    bx.train(agent, prices, steps=4_000, num_envs=8, run_dir="run", progress=False)
    assert_allclose(bx.load_policy("run").values([1]), [2e6, 5e6], rtol=0.1)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("name", ["ppo", "dqn", "reinforce", "sac", "td3"])
def test_the_value_of_a_state_is_stored_and_in_the_environments_units(name):
    def prices():
        space = Box(-1, 1, ()) if name in ("sac", "td3") else Discrete(2)
        return Quiz(action_space=space, pay=lambda action, answer: 1e6 * (2 + answer))

    steps = {"dqn": 8_000, "sac": 3_000, "td3": 3_000}.get(name, 20_000)
    run = bx.train(AGENTS[name](), prices, steps=steps, num_envs=8, run_dir="run", verdict=False)
    values = [bx.load_policy("run").state_value([answer]) for answer in range(4)]
    assert_allclose(values, [2e6, 3e6, 4e6, 5e6], rtol=0.15)
    assert run.policy.state_value([3]) == pytest.approx(values[3])


def test_a_policy_without_a_critic_to_ask_says_why():
    with pytest.raises(bx.BellmaxError, match="memory of its own"):
        policy_for(bx.PPO(network=small("gru")), Discrete(2)).state_value(SEEN, mask=[1, 1])
    with pytest.raises(bx.BellmaxError, match=r"no critic.*before Bellmax 0\.3"):
        policy_for(bx.BC(network=SMALL), Discrete(2)).state_value(SEEN, mask=[1, 1])


def test_a_file_of_the_first_release_says_what_it_does_not_state():
    with pytest.warns(bx.BellmaxWarning, match="does not state how rewards were scaled"):
        assert bx.load_policy(stored.FORMATS / "1/dqn").values(np.zeros(4)).shape == (2,)
    with pytest.raises(bx.BellmaxError, match="does not state the unit"):
        bx.load_policy(stored.FORMATS / "1/c51").values(np.zeros(4))


@pytest.mark.parametrize("question", [questions.probabilities, questions.values])
def test_a_refusal_names_exactly_the_agents_that_answer(question):
    answering, messages = set(), set()
    for kind in AGENTS.values():
        action = Box(0, 1) if issubclass(kind, bx.TD3) else Discrete(2)
        update = update_for(Setup.chosen_for(final_agent(kind()), EnvSpec.of(Box(0, 1), action)))

        def ask(state, update=update):
            function = update.greedy(state)
            return question(function, np.zeros((1, 1)), None, np.ones(1, bool), function.blank_state(1))

        try:
            update.shapes(ask)
            answering.add(kind.__name__)
        except bx.BellmaxError as error:
            messages.add(str(error))
    (message,) = messages
    assert set(re.findall(r"\w+", message.partition("Those of")[2])) - {"and", "have", "one", "do"} == answering


def test_commands_take_the_sampled_policy(capsys):
    bx.train(bx.PPO(network=SMALL, rollout_steps=8), "CartPole-v1", steps=1, run_dir="run", progress=False)
    assert main(["eval", "run", "--sampled", "--json", "--workers", "0"]) == 0
    expected = bx.evaluate(bx.load_policy("run").sampled(), "CartPole-v1").returns.tolist()
    assert json.loads(capsys.readouterr().out)["returns"] == expected
    assert expected != bx.evaluate(bx.load_policy("run"), "CartPole-v1").returns.tolist()
    assert main(["export", "run", "--sampled"]) == 0 and "gumbel: float32[batch, 2]" in capsys.readouterr().out

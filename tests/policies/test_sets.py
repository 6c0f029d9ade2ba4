"""Sets and dependent choices, against enumeration."""

import functools
import itertools
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiDiscrete, Sequence
from helpers import SMALL, assert_same, learner_and_actor, random_steps, runner, scrambled, small
from numpy.testing import assert_allclose
from workshop import Shows, Workshop, workshop

import bellmax as bx
from bellmax.cli import main
from bellmax.data import spaces
from bellmax.maths import chains
from bellmax.networks.trunk import Inputs

TINY = small(set_width=8, set_rounds=1)


def untrained(kind, env, scale=0.3):
    replay = bx.Replay(capacity=50) if issubclass(kind, bx.agents.OffPolicyAgent) else None
    return scrambled(bx.Learner(kind(network=TINY), bx.make_envs(env).spec, replay=replay).policy, scale)


@functools.cache
def policy_of(kind, scale=0.3):
    return untrained(kind, workshop(), scale)


def situation(seed, **sizes):
    env = Workshop(**sizes)
    return env.reset(seed=seed)[0], env.action_masks()


def legal_actions(observation, mask):
    """In the order of the space: two helpers, a job, a machine."""
    helpers = itertools.permutations(range(len(observation["helpers"])), 2)
    pairs = np.argwhere(mask["machine"] & observation["waiting"][:, None]).tolist()
    return np.array([[*two, *pair] for two, pair in itertools.product(helpers, pairs)])


def output_of(policy, observation, mask, count=1):
    """The model's, for so many copies of the situation."""
    _, (seen, legal) = policy._read(observation, mask, ())
    seen, legal = jax.tree.map(lambda array: np.broadcast_to(array, (1, count, *array.shape)), (seen, legal))
    function, first = policy._engine.function, np.ones((1, count), bool)
    return function.model(Inputs(function.preprocessor(seen, first, None)[0], first, {}), legal)


def distribution_of(*arguments):
    return eqx.filter_jit(lambda: output_of(*arguments).discrete)()


def ask(output, method, *arguments):
    """As one program, since compiling each operation by itself takes ten times as long."""
    return np.asarray(eqx.filter_jit(getattr(type(output), method))(output, *arguments))


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(2))
def test_probabilities_entropy_and_divergence_are_those_of_the_joint_choice(seed):
    observation, mask = situation(seed)
    actions, policy = legal_actions(observation, mask), policy_of(bx.PPO, 0.4)
    one, other = (distribution_of(each, observation, mask, len(actions)) for each in (policy, policy_of(bx.PPO, 0.2)))
    p, q = (np.exp(ask(each, "log_prob", actions[None])[0]) for each in (one, other))
    assert p.sum() == pytest.approx(1, abs=1e-4) and p.max() > 1.5 * p.min()
    assert ask(one, "entropy")[0, 0] == pytest.approx(-p @ np.log(p), abs=1e-3)
    assert ask(one, "kl", other)[0, 0] == pytest.approx(p @ np.log(p / q), abs=1e-3)
    stated = policy.probabilities(observation, mask=mask)
    for column, chances in enumerate([*stated["helpers"], stated["job"], stated["machine"]]):
        assert_allclose(np.bincount(actions[:, column], p, len(chances)), chances, atol=1e-4)

    drawn = ask(distribution_of(policy, observation, mask, 8_000), "sample", jax.random.key(0))[0]
    shares = (drawn[:, None] == actions).all(-1).mean(0)
    assert shares.sum() == pytest.approx(1) and np.abs(shares - p).max() < 0.02


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.parametrize("kind", [bx.PPO, bx.REINFORCE])
def test_without_a_bonus_the_entropy_is_reported_without_enumerating_picks(kind, monkeypatch):
    def entropy(**settings):
        learner, actor = learner_and_actor(kind(network=TINY, learning_rate=0.0, **settings), workshop(), num_envs=32)
        return learner.learn(actor.run(learner.collect_policy, length=32))["entropy"]

    exact = entropy(entropy_weight=0.01)
    monkeypatch.delattr(chains, "combinations")
    assert entropy() == pytest.approx(exact, rel=0.02)


def test_beyond_enumeration_the_entropy_is_right_on_average(monkeypatch):
    joint = distribution_of(policy_of(bx.PPO), *situation(0), 1_000)
    exact = ask(joint, "entropy")[0, 0]
    monkeypatch.setattr(chains, "MOST_ENUMERATED", 1)
    drawn = np.asarray(jax.jit(lambda: joint.entropy())())  # traced anew
    assert drawn.std() > 0.001 and drawn.mean() == pytest.approx(exact, abs=0.02)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [bx.DQN, bx.C51])
def test_the_best_action_and_each_options_value_are_those_of_all_legal_combinations(kind):
    (observation, mask), policy = situation(1), policy_of(kind)
    actions = legal_actions(observation, mask)

    @jax.jit
    def values_and_best():
        values = output_of(policy, observation, mask, len(actions))
        return policy._engine.function.model.expected(values.of(actions[None]))[0], values.best()[0, 0]

    each, best = map(np.asarray, values_and_best())
    assert best.tolist() == actions[each.argmax()].tolist()
    expected = [each[actions[:, 2] == job].max(initial=-np.inf) for job in range(4)]
    unit = policy._engine.function.reward_unit
    assert_allclose(policy.values(observation, mask=mask)["job"] / unit, expected, atol=1e-4)


def test_order_and_padding_change_nothing():
    (observation, mask), policy = situation(3), policy_of(bx.PPO)
    graph = observation["machines"]
    jobs, machines = np.array([2, 0, 3, 1]), np.arange(len(graph.nodes))[::-1]
    changed = observation | {
        "jobs": np.concatenate([observation["jobs"][jobs], np.full((3, 2), 1e20)]),
        "waiting": np.concatenate([observation["waiting"][jobs], [False] * 3]),
        "machines": GraphInstance(graph.nodes[machines], graph.edges[::-1], machines[graph.edge_links[::-1]]),
    }
    table = np.pad(mask["machine"][jobs][:, machines], [(0, 3), (0, 0)])
    before, after = policy.probabilities(observation, mask=mask), policy.probabilities(changed, mask={"machine": table})
    assert len(graph.edge_links) and np.ptp(before["helpers"]) > 0.01
    assert_allclose(after["job"], [*before["job"][jobs], 0, 0, 0], atol=1e-5)
    assert_allclose(after["machine"], before["machine"][machines], atol=1e-5)
    assert_allclose(after["helpers"], before["helpers"], atol=1e-5)


def assert_export_acts_alike(policy, path, env):
    policy.export(path)
    with bx.make_envs(env, num_envs=5) as envs:
        step, spec = envs.reset(seed=0), envs.spec
    inputs = dict(
        zip(spaces.paths(spec.observation, "observation"), spec.observation.flatten(step.observation), strict=True)
    )
    exported = runner(path)[0](inputs | {"action_mask": spec.unpack(step.mask)})
    actions = spec.action.flatten(policy.act_batch(step.observation, mask=spec.unpack(step.mask))[0])
    for name, action in zip(spaces.paths(spec.action, "action"), actions, strict=True):
        assert (exported[name] == action).all()


@pytest.mark.parametrize("kind", [bx.PPO, pytest.param(bx.DQN, marks=pytest.mark.thorough)])
def test_a_stored_policy_and_its_export_take_larger_sets(kind):
    policy_of(kind).save("policy")
    policy, larger = bx.load_policy("policy"), workshop(jobs=30, machines=9, helpers=20)
    assert len(bx.evaluate(policy, larger, episodes=4).returns) == 4  # The environment asserts that all is legal.
    assert_export_acts_alike(policy, "policy.stablehlo", larger)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [bx.PPO, bx.DQN])
def test_onnx_takes_larger_sets_for_one_choice_and_the_trained_sizes_for_several(kind, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    from job_shop import declared

    assert_export_acts_alike(untrained(kind, declared(3, 2)), "one.onnx", declared(5, 4))
    assert_export_acts_alike(policy_of(kind), "several.onnx", workshop())


OFF = {"warmup_steps": 40, "batch_size": 8, "sequence_length": 2, "burn_in": 1, "updates_per_step": 0.25}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "agent",
    [
        bx.PPO(network=small("gru", set_width=8), rollout_steps=16, epochs=1),
        bx.REINFORCE(network=TINY),
        bx.DQN(network=small("lstm", set_width=8), **OFF),
        bx.C51(network=TINY, atoms=5, **OFF),
        bx.SAC(network=TINY, **OFF),
    ],
    ids=lambda agent: type(agent).__name__,
)
def test_it_combines_with_memory_workers_priorities_and_exact_resume(agent):
    replay = bx.Replay(capacity=200, prioritized=True) if isinstance(agent, bx.agents.OffPolicyAgent) else None
    env = workshop(speed=not isinstance(agent, bx.DQN | bx.C51))
    train = functools.partial(bx.train, agent, env, steps=150, num_envs=2, replay=replay, resume=True, progress=False)
    train(run_dir="cut", workers=2, triggers=[bx.Every(70, lambda run: run.stop())])
    assert_same(train(run_dir="cut").policy, train(run_dir="whole").policy)


@pytest.mark.thorough
@pytest.mark.long
def test_cloning_learns_a_choice_among_things():
    with bx.make_envs(workshop(), num_envs=8) as envs, bx.DatasetWriter("data", envs.spec) as writer:
        rollout = bx.Actor(envs, observers=[writer]).run(policy_of(bx.PPO), length=200)
    clone = bx.train(bx.BC(network=SMALL, batch_size=64), dataset="data", steps=1_000, progress=False).policy
    step = rollout.steps[0]
    assert (
        np.mean(
            clone.act_batch(step.observation, mask=envs.spec.unpack(step.mask))[0]["job"] == rollout.action["job"][0]
        )
        > 0.7
    )


ROWS, NODES = Sequence(Box(0, 1, (1,)), stack=True), Graph(Box(0, 1, (1,)), None)
AMONG = {"action": bx.Choice(among="observation", distinct=True)}


@pytest.mark.parametrize(
    ("space", "shown", "mask", "message"),
    [
        (ROWS, np.zeros((4, 1)), None, "observation has 4 entities, and its Set's limit is 3"),
        (ROWS, np.zeros((0, 1)), None, "choice 'action' has no legal option: the set 'observation' is empty"),
        (ROWS, np.zeros((1, 1)), None, "choice 'action' has fewer legal options than its 2 distinct picks"),
        (ROWS, np.zeros((3, 1)), [0, 1, 0], "fewer legal options"),
        (ROWS, np.zeros((3, 1)), [1] * 5, r"mask for the choice 'action' must have 3 entries.*\(5,\)"),
        (NODES, GraphInstance(np.zeros((2, 1)), None, np.array([[0, 2]])), None, "link to node 2, and only 2 nodes"),
        (NODES, GraphInstance(np.zeros((2, 1)), None, np.zeros((3, 2), int)), None, "3 edges.*edge_limit is 2"),
    ],
)
def test_bad_input_names_the_environment_and_the_path(space, shown, mask, message):
    sets = {"observation": bx.Set(edge_limit=2 if space is NODES else None)}
    env = bx.Env(lambda: Shows(space, MultiDiscrete([3, 3]), shown, mask), sets=sets, choices=AMONG)
    with pytest.raises(bx.BellmaxError, match=f"Environment 0, step 0: .*{message}"):
        random_steps(bx.make_envs(env), 1)


@pytest.mark.parametrize(("things", "declared"), [(Box(0, 1, (3, 1)), bx.Set()), (ROWS, bx.Set(limit=3))])
def test_a_key_named_observation_is_not_the_whole(things, declared):
    space = Dict(observation=things, goal=Box(0, 1, (3,)))
    shown = {"observation": np.zeros((3, 1)), "goal": np.ones(3)}
    envs = bx.make_envs(bx.Env(lambda: Shows(space, Discrete(3), shown), sets={"observation": declared}))
    assert "goal" not in envs.spec.counts and random_steps(envs, 1).observation["goal"].all()


def test_a_flat_mask_of_sorted_keys_is_doubted_also_with_choices():
    parts = Box(0, 1), Dict({"tool": Discrete(2), "place": Discrete(3)}), np.zeros(1), np.ones(5)
    with pytest.warns(bx.BellmaxWarning, match="Gymnasium may have sorted"):
        bx.make_envs(bx.Env(lambda: Shows(*parts), choices={"tool": bx.Choice()}))


@pytest.mark.thorough
def test_an_empty_set_that_is_only_observed_is_fine():
    env = bx.Env(lambda: Shows(ROWS, Box(0, 1), np.zeros((0, 1))), sets={"observation": bx.Set(limit=3)})
    assert np.isfinite(bx.train(bx.PPO(network=TINY, rollout_steps=4), env, steps=64, progress=False).policy.act([])[0])


@pytest.mark.parametrize(
    ("sets", "choices", "message"),
    [
        ({"tabel": {}}, {}, "names 'tabel'.*Did you mean 'table'"),
        ({"table": {"present": "used"}}, {}, "names 'used', which is no array"),
        ({"table": {"limit": 9}}, {}, "has a fixed size, so it takes no limit="),
        ({}, {"one": {"among": "table"}}, "which is no set"),
        ({"table": {}}, {"two": {"among": "table"}}, "has 3 options, and the set 'table' has room for 5"),
        ({}, {"one": {"after": "two"}, "two": {"after": "one"}}, "in a circle"),
    ],
)
def test_a_wrong_declaration_is_named(sets, choices, message):
    spaces = Dict(table=Box(0, 1, (5, 2))), Dict(one=Discrete(5), two=Discrete(3))
    with pytest.raises(bx.BellmaxError, match=message):
        bx.make_envs(bx.Env(lambda: Shows(*spaces, {"table": np.zeros((5, 2))}), sets=sets, choices=choices))


@pytest.mark.thorough
def test_check_prints_flags_that_work_and_a_run_keeps_them(capsys):
    assert main(["check", "knapsack:Knapsack", "--steps", "1"]) == 0
    flags = ["--env.sets", 'items={present="fits"}', "--env.choices", 'action={among="items"}']
    assert "{} '{}' {} '{}'".format(*flags) in capsys.readouterr().out
    words = "train ppo knapsack:Knapsack --env.args count=6 --steps 1 --rollout-steps 4 --workers 0 --run-dir run"
    assert main([*words.split(), *flags]) == 0 and main(["resume", "run", "--steps", "60"]) == 0
    assert 'among = "items"' in Path("run/config.toml").read_text()


def test_check_asks_for_all_limits_at_once(capsys):
    assert main(["check", "workshop:Workshop"]) == 2
    flags = ["--env.sets", "machines={limit=N, edge_limit=N}", "helpers={limit=N}"]
    assert "{} '{}' '{}'".format(*flags) in capsys.readouterr().err
    assert main(["check", "workshop:Workshop", *(flag.replace("N", "4") for flag in flags)]) != 2


def couriers():
    courier = Dict(offset=Box(0, 1, (2,)), van=Discrete(2))
    return Shows(Dict(couriers=Sequence(courier)), Discrete(6), {"couriers": (courier.sample(),)})


def test_check_advises_a_choice_among_a_declared_set_which_is_enough_by_itself(capsys):
    flags = ["--env.choices", 'action={among="couriers"}']
    assert main(["check", f"{__name__}:couriers", "--env.sets", "couriers={limit=6}"]) == 0
    assert "or {} '{}'.".format(*flags) in capsys.readouterr().out
    assert main(["check", f"{__name__}:couriers", *flags]) == 0
    assert "couriers has up to 6 entities; action chooses among them" in capsys.readouterr().out


def jobs_or_waiting():
    return Shows(Box(0, 1, (6, 2)), Discrete(7), np.zeros((6, 2), np.float32))


def test_an_option_beside_the_things_is_asked_to_have_a_row(capsys):
    assert main(["check", f"{__name__}:jobs_or_waiting"]) == 0 and "add a row for none" in capsys.readouterr().out
    declared = {"sets": {"observation": bx.Set()}, "choices": {"action": bx.Choice(among="observation")}}
    with pytest.raises(bx.BellmaxError, match="such as waiting, needs a row too"):
        bx.make_envs(bx.Env(jobs_or_waiting, **declared))

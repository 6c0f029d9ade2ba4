"""The features that lie beside the support table. Each pair of them works together, or is refused by name."""

import functools
import itertools

import numpy as np
import pytest
from courier import courier
from helpers import assert_same, random_steps, runner, scrambled, small

import bellmax as bx
from bellmax.data import spaces

FEATURES = ("sets", "dependent choices", "game", "discount", "hindsight", "memory", "sampled export", "tuning")
REFUSED = {"game", "hindsight"}
COVER = {f"all but {name}": set(FEATURES) - {name} for name in sorted(REFUSED)}
NETWORK = small("gru", set_width=4, set_rounds=1)
each_case = pytest.mark.parametrize("features", COVER.values(), ids=COVER)


def arguments_for(features):
    shared = {"network": NETWORK, "batch_size": 8, "sequence_length": 2, "rollout_steps": 8}
    if "hindsight" in features:
        agent = bx.SAC(**shared, burn_in=1, warmup_steps=20, updates_per_step=0.1)
        options = {"replay": bx.Replay(capacity=2_000, hindsight=True, prioritized=True)}
    else:
        agent, options = bx.PPO(**shared, epochs=1), {}
    return {"agent": agent, "env": courier("game" in features), "num_envs": 2, "progress": False, **options}


def test_every_pair_is_covered():
    pairs = map(set, itertools.combinations(FEATURES, 2))
    assert [pair for pair in pairs if not any(pair <= features for features in COVER.values())] == [REFUSED]


def test_a_game_with_hindsight_is_refused():
    with pytest.raises(bx.BellmaxError, match="cannot go with a game"):
        bx.train(**arguments_for(FEATURES), steps=1)


@pytest.mark.thorough
@pytest.mark.long
@each_case
def test_they_train_and_resume_exactly(features):
    train = functools.partial(bx.train, **arguments_for(features), steps=300, resume=True)
    train(run_dir="cut", workers=2, triggers=[bx.Every(150, lambda run: run.stop())])
    whole = train(run_dir="whole").policy
    assert_same(train(run_dir="cut").policy, whole)

    plain = arguments_for(features) | {"env": courier("game" in features, discount_key=None)}
    with pytest.raises(AssertionError):
        assert_same(bx.train(**plain, steps=300).policy, whole)


@pytest.mark.thorough
@pytest.mark.long
@each_case
def test_they_are_tuned(features):
    space = {"learning_rate.start": {"low": 1e-4, "high": 1e-2}}
    study = bx.tune(**arguments_for(features), steps=100, space=space, trials=2, repeats=2, processes=0)
    run = bx.train(**study.arguments, progress=False)
    assert np.isfinite(study.scores).all() and run.policy.spec.sets and run.metrics["updates"] > 0


@pytest.mark.thorough
@each_case
def test_their_sampled_exports_remember_and_draw_alike(features):
    policy = scrambled(bx.train(**arguments_for(features), steps=1).policy, 0.3)
    calls = []
    for path in ("policy.stablehlo", "policy.onnx", "policy.tflite"):
        policy.sampled().export(path)
        calls.append(runner(path)[0])
    envs = bx.make_envs(courier(), num_envs=4)
    spec, steps, rng = envs.spec, random_steps(envs, 10), np.random.default_rng(0)
    state, memory, surprises = None, np.zeros((4, NETWORK.memory_size), np.float32), 0
    for step in (steps[row] for row in range(10)):
        legal = spec.unpack(step.mask)
        names = spaces.paths(spec.observation, "observation")
        inputs = dict(zip(names, spec.observation.flatten(step.observation), strict=True))
        inputs |= {"action_mask": legal, "first": step.first, "state.0": memory}
        noise = rng.gumbel(size=(4, spec.layout.choices)).astype(np.float32)
        greedy, state = policy.act_batch(step.observation, state, first=step.first, mask=legal)
        drawn = calls[0](inputs | {"gumbel": noise})
        for call, name in itertools.product(calls, greedy):
            assert (call(inputs | {"gumbel": 0 * noise})[f"action.{name}"] == greedy[name]).all()
            assert (call(inputs | {"gumbel": noise})[f"action.{name}"] == drawn[f"action.{name}"]).all()
        assert (drawn["action.parcel"] != drawn["action.way"]).all()
        surprises += np.count_nonzero(drawn["action.parcel"] != greedy["parcel"])
        memory = np.asarray(drawn["next_state.0"])
    assert surprises

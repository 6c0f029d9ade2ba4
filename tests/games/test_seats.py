"""A policy tells its seat where the observation does not, and otherwise works without one."""

import functools
from pathlib import Path

import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import SMALL, assert_same, small
from tabletop import Matrix, Round, follow_the_cue, keep_apart, rock_paper_scissors, roles, tug_of_war

import bellmax as bx
from bellmax.cli import main

PPO = bx.PPO(network=SMALL, rollout_steps=32, learning_rate=3e-3)
DQN = bx.DQN(network=SMALL, warmup_steps=100, batch_size=32)
BLANK = np.zeros(2, np.float32)
SEATS = ("left", "right")
REFUSAL = r"acts differently in different seats.*\['left', 'right'\].*policy\.seat\('left'\)"


def trained(agent, game, steps=3_000, **options):
    return bx.train(agent, game, steps=steps, progress=False, **options).policy


@functools.cache
def team():
    return trained(PPO, roles)


@pytest.mark.thorough
def test_seats_that_see_the_same_learn_to_act_differently():
    policy = team()
    assert [policy.seat(name).act(BLANK)[0] for name in SEATS] == [0, 1]
    assert policy.seat("right").probabilities(BLANK)[1] > 0.8
    assert bx.evaluate(policy, roles).returns.mean() == 1


def test_such_a_policy_refuses_a_call_without_a_seat():
    policy = team()
    calls = (policy.act, policy.sampled().act, policy.probabilities, lambda seen: policy.act_batch(seen[None]))
    for call in (*calls, lambda _: policy.export("policy.stablehlo")):
        with pytest.raises(bx.BellmaxError, match=REFUSAL):
            call(BLANK)
    with pytest.raises(bx.BellmaxError, match=r"does not play the seat 'rihgt'\. Did you mean 'right'"):
        policy.seat("rihgt")


def test_the_whole_policy_and_one_seat_are_saved():
    team().save("team.policy")
    team().seat("right").sampled().save("right.policy")
    with pytest.raises(bx.BellmaxError, match=REFUSAL):
        bx.load_policy("team.policy").act(BLANK)
    expected = team().seat("right").probabilities(BLANK)
    for policy in (bx.load_policy("team.policy").seat("right"), bx.load_policy("right.policy")):
        np.testing.assert_array_equal(policy.probabilities(BLANK), expected)


def test_an_opponent_knows_its_seat_and_a_seated_policy_keeps_its_own():
    assert bx.evaluate(team(), roles, opponent=team()).returns.mean() == 1
    assert bx.evaluate(team(), bx.Env(roles, seats=["right"]), opponent=lambda seen: 0).returns.mean() == 1
    assert bx.evaluate(team().seat("left"), roles, opponent="self").returns.mean() == 0


def test_it_refuses_a_seat_that_it_has_never_played():
    class Renamed(Matrix):
        possible_agents = ["left", "middle"]

    with pytest.raises(bx.BellmaxError, match="has never played 'middle'"):
        bx.evaluate(team(), lambda: Renamed(None), opponent="self")


def exported_action(path):
    if path.endswith(".stablehlo"):
        return jax.export.deserialize(Path(path).read_bytes()).call({"observation": BLANK[None]})["action"]
    if path.endswith(".onnx"):
        return pytest.importorskip("onnxruntime").InferenceSession(path).run(None, {"observation": BLANK[None]})[0]
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(path)
    return interpreter.get_signature_runner()(observation=BLANK[None])["action"]


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("suffix", ["stablehlo", "onnx", "tflite"])
def test_a_seat_is_exported(suffix):
    team().save("team.policy")
    for action, name in enumerate(SEATS):
        assert not main(["export", "team.policy", "--seat", name, "--out", f"{name}.{suffix}"])
        assert exported_action(f"{name}.{suffix}").tolist() == [action]


def test_a_policy_that_needs_no_seat_takes_one_and_one_from_no_game_does_not():
    policy = bx.Learner(PPO, bx.make_envs("pgx/tic_tac_toe").spec).policy
    seen = {"observation": np.eye(3)[..., None].repeat(2, -1), "action_mask": np.ones(9)}
    np.testing.assert_array_equal(policy.seat("player_1").probabilities(seen), policy.probabilities(seen))
    with pytest.raises(bx.BellmaxError, match="not trained in a game"):
        bx.Learner(PPO, bx.make_envs("CartPole-v1").spec).policy.seat("left")


def sides(left, right, cue):
    return -abs(left[0] + 0.5), -abs(right[0] - 0.5)


def in_order(actions, made):
    return jnp.full(2, (made == 2) & (actions[0] == 0) & (actions[1] == 1))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("agent", "game", "least"),
    [
        (PPO, keep_apart, 1),
        (DQN, keep_apart, 1),
        (PPO, lambda: roles(cues=0), 1),
        (bx.PPO(network=small("gru", frames=2), rollout_steps=32, learning_rate=3e-3), lambda: roles(rounds=3), 3),
        (bx.SAC(network=SMALL, warmup_steps=100, batch_size=32), lambda: Matrix(sides, Box(-1, 1, (1,))), -0.2),
        (PPO, bx.Env(roles, opponent="pool"), 1),
        (PPO, Round(in_order), 1),
    ],
    ids=["symmetric", "replay", "never twice", "memory", "continuous", "pool", "compiled"],
)
def test_every_way_of_training_tells_the_seats_apart(agent, game, least, optimized):
    policy = trained(agent, game, steps=5_000)
    assert bx.evaluate(policy, game).returns.mean() >= least
    with pytest.raises(bx.BellmaxError, match="acts differently in different seats"):
        policy.export("policy.stablehlo")


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.parametrize("cues", [2, 0], ids=["two cues", "never twice"])
def test_so_does_a_contest_that_pays_its_seats_for_different_actions(cues, optimized):
    policy = trained(DQN, lambda: tug_of_war(cues))
    assert [policy.seat(name).values(np.float32([1, 0])).argmax() for name in SEATS] == [1, 0]


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.parametrize("agent", [PPO, DQN], ids=["PPO", "DQN"])
@pytest.mark.parametrize(
    "game",
    [
        rock_paper_scissors,
        bx.Env(rock_paper_scissors, args={"rounds": 5}, opponent="pool"),
        follow_the_cue,
        functools.partial(roles, shows_seat=True),
    ],
    ids=["a symmetric contest", "against a pool", "a symmetric team", "other observations"],
)
def test_other_games_need_no_seat(agent, game, optimized):
    policy = trained(agent, game)
    assert policy.act(BLANK)[0] == policy.seat("right").act(BLANK)[0] == policy.seat("left").act(BLANK)[0]
    policy.export("policy.stablehlo")


@pytest.mark.thorough
def test_seats_that_come_to_see_the_same_are_told_apart_from_then_on():
    def blindfold(run):
        if run.steps < 1_500:
            run.policy.act(BLANK)
        else:
            run.envs.set_attr("shows_seat", False)

    game = functools.partial(roles, shows_seat=True)
    triggers = [bx.Every(500, blindfold), bx.Export(6_000)]
    policy = trained(PPO, game, steps=6_000, run_dir="run", triggers=triggers)
    assert bx.evaluate(policy, roles).returns.mean() == 1
    assert [exported_action(str(path)).item() for path in sorted(Path("run/exports").glob("*.stablehlo"))] == [0, 1]


@pytest.mark.thorough
def test_a_loop_by_hand_learns_the_seats_too():
    with bx.make_envs(roles, num_envs=8) as games:
        learner, actor, buffer = bx.Learner(PPO, games.spec), bx.Actor(games), bx.ReplayBuffer(games.spec)
        for _ in range(10):
            learner.learn(rollout := actor.run(learner.collect_policy, length=32))
        buffer.add(rollout)
    assert [learner.policy.seat(name).act(BLANK)[0] for name in SEATS] == [0, 1]


@pytest.mark.thorough
def test_a_resumed_run_keeps_what_it_knows_of_the_seats(optimized):
    whole = trained(DQN, roles, steps=600)
    trained(DQN, roles, steps=600, run_dir="run", triggers=[bx.Every(130, lambda run: run.stop())])
    assert_same(whole, trained(DQN, roles, steps=600, run_dir="run", resume=True))

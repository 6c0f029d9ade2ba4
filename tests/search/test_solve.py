"""solve against exhaustive search, and what it refuses."""

import copy
import json
import os
import pickle
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import scrambled, small
from ladders import (
    Bet,
    CompiledBet,
    ForgetfulLadder,
    Ladder,
    LockedLadder,
    Nim,
    best_return,
    lowest,
    played,
    steps_during,
)

import bellmax as bx
from bellmax.cli import main


def solve(policy=lowest, env=Ladder, **options):
    return bx.solve(policy, env, progress=False, **options)


def untrained(env, agent):
    with bx.make_envs(env) as envs:
        replay = bx.Replay(capacity=50) if hasattr(agent, "n_step") else None
        return scrambled(bx.Learner(agent, envs.spec, replay=replay).policy)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("guide", [lowest, "random"])
def test_a_small_instance_is_solved_exactly_and_the_search_then_ends(guide, seed):
    solution = solve(guide, seed=seed, steps=50_000)
    assert solution.episode_return == pytest.approx(best_return(seed)) == played(Ladder(), solution.actions, seed)
    assert solution.steps < 10_000 and 0 < solution.simulator_share < 1


@pytest.mark.parametrize("agent", [bx.PPO(network=small("gru", frames=2)), bx.DQN(network=small())], ids=["ppo", "dqn"])
def test_the_policys_own_episode_is_that_of_a_plain_loop(agent):
    policy, env, state, total = untrained(Ladder, agent), Ladder(), None, 0
    observation, info = env.reset(seed=3)
    for _ in range(6):
        action, state = policy.act(observation, state, mask=info["action_mask"])
        observation, reward, _, _, info = env.step(action)
        total += reward
    solution = solve(policy, seed=3, steps=5_000)
    assert solution.policy_return == pytest.approx(total) and solution.episode_return == pytest.approx(best_return(3))


@pytest.mark.parametrize("how", [None, "replay"])
def test_it_keeps_its_budget_is_never_worse_and_improves_with_more(how):
    env, means = bx.Env(Ladder, args={"length": 20}), []
    for budget in (20, 45, 300, 3_000):
        results = [steps_during(lambda: solve(env=env, seed=seed, steps=budget, copy=how)) for seed in range(3)]  # noqa: B023
        for taken, solution in results:
            assert taken - 20 == solution.steps <= budget  # The last check is not counted.
            assert solution.episode_return >= solution.policy_return
        means.append(np.mean([solution.episode_return for _, solution in results]))
    assert means[0] <= means[1] < means[2] < means[3]


def test_options_reach_the_reset_and_seconds_end_the_search():
    solution = solve(env=bx.Env(Ladder, args={"length": 60}), options={"scale": 100}, seconds=0.3)
    assert solution.episode_return == pytest.approx(played(Ladder(60), solution.actions, options={"scale": 100}))


@pytest.mark.parametrize("kind", [LockedLadder, ForgetfulLadder])
def test_an_environment_whose_copies_fail_is_replayed(kind):
    taken, solution = steps_during(lambda: solve(env=kind, seed=1, steps=20_000))
    assert solution.episode_return == pytest.approx(best_return(1)) and taken - 6 == solution.steps


def test_the_users_copy_function_gets_the_unwrapped_environment_and_saves_the_replays():
    env, kinds = bx.Env(LockedLadder, wrappers=["TimeLimit(6)"], reset_options={"scale": 1}), set()

    def cheap(ladder):
        kinds.add(type(ladder))
        return copy.copy(ladder)

    copied, replayed = solve(env=env, copy=cheap), solve(env=env)
    assert kinds == {LockedLadder} and copied.actions == replayed.actions and copied.steps < replayed.steps / 2
    with pytest.raises(bx.BellmaxError, match="lacks a part of the state"):
        solve(env=ForgetfulLadder, copy=copy.copy)
    with pytest.raises(bx.BellmaxError, match="must return a new environment"):
        solve(copy=lambda ladder: ladder)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("name", ["Pendulum-v1", "InvertedPendulum-v5", "ale_py:ALE/Breakout-v5"])
def test_real_simulators_give_the_return_that_it_states(name):
    args = {"repeat_action_probability": 0.0, "obs_type": "ram"} if "ALE" in name else {}
    solution = solve("random", bx.Env(name, args=args, wrappers=["TimeLimit(40)"]), seed=2, steps=1_500)
    env = gym.wrappers.TimeLimit(gym.make(name, **args), 40)
    assert solution.episode_return == pytest.approx(played(env, solution.actions, 2))
    assert solution.episode_return > solution.policy_return or "ALE" in name


def test_a_compiled_environment_starts_from_the_key_of_the_seed():
    import jax

    solution, env = solve(lambda _: [0.0], bx.envs.Pendulum, seed=4, steps=1_500), bx.envs.Pendulum()
    state, total = env.reset(jax.random.key(4))[0], 0
    for action in solution.actions:
        state, _, reward, *_ = env.step(state, action, None)
        total += reward
    assert solution.policy_return < solution.episode_return == pytest.approx(float(total), rel=1e-3)


def test_a_ready_environment_and_the_global_generators_are_left_as_they_were():
    env = Ladder()
    env.reset(seed=5)
    env.step(1)
    before = pickle.dumps((env, np.random.get_state()))
    solution = solve(lambda _, mask: np.random.choice(np.flatnonzero(mask)), env, steps=3_000)
    assert pickle.dumps((env, np.random.get_state())) == before
    assert solution.episode_return == pytest.approx(best_return(0))


def test_each_line_has_its_own_copy_of_a_rule_with_state():
    class Counting:
        def reset(self):
            self.time = 0

        def __call__(self, observation, mask, env):
            assert self.time == observation[0] == env.time
            self.time += 1
            return lowest(observation, mask)

    assert solve(Counting()).episode_return == pytest.approx(best_return(0))


@pytest.mark.parametrize(("limit", "most"), [({"per_episode": 4}, 4), ({"per_step": 0.5}, 3)])
def test_limits_come_before_the_return(limit, most):
    env, seed = bx.Env(Ladder, constraints={"wear": bx.Constraint(**limit)}), 1
    solution = solve(lambda _, mask: np.flatnonzero(mask)[-1], env, seed=seed)
    assert solution.episode_return == pytest.approx(best_return(seed, most_wear=most)) != best_return(seed)
    assert solution.meets_limits and solution.costs == {"wear": sum(solution.actions)}
    policy = bx.train(bx.PPO(network=small(), rollout_steps=8), env, steps=64, verdict=False, progress=False).policy
    assert solve(policy, Ladder, seed=seed).actions == solution.actions  # It brings its limits along.


def test_it_says_when_no_episode_meets_the_limits_or_a_cost_is_never_given():
    solution = solve(env=bx.Env(Ladder, constraints={"wear": bx.Constraint(per_episode=1)}))
    assert not solution.meets_limits and solution.costs == {"wear": 3} and "nearest" in str(solution)
    with pytest.warns(bx.BellmaxWarning, match="waer"):
        solve(env=bx.Env(Ladder, constraints={"waer": bx.Constraint(per_episode=1)}), steps=100)


class RiskyLadder(Ladder):
    """Only an action that the rule never takes is random."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + (100 * self.np_random.random() if action == 2 else 0), *rest


class UnseededLadder(Ladder):
    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        return observation + np.float32(np.random.random()), info


@pytest.mark.parametrize(
    ("guide", "env", "words"),
    [
        *((lambda _: 1, bx.Env(Bet, args={"source": each}), "random.*Search") for each in ("own", "other", "global")),
        (lambda _: 1, CompiledBet, "random.*Search"),
        (lowest, RiskyLadder, "random.*Search"),
        (lowest, UnseededLadder, "different episodes for the same seed"),
        (lambda _: 1, Nim, "game.*Search"),
        (lowest, lambda: gym.vector.SyncVectorEnv([Bet]), "batch"),
        (lowest, bx.Env(Ladder, args={"length": 3_000}), "had not ended"),
        (lambda _: 0, Ladder, "masked out"),
        (lowest, LockedLadder(), "cannot be copied"),
    ],
)
def test_refusals(guide, env, words):
    with pytest.raises(bx.BellmaxError, match=words):
        solve(guide, env, steps=2_000)


def test_steps_that_draw_numbers_without_effect_are_solved():
    lake = bx.Env("FrozenLake-v1", args={"is_slippery": False, "desc": ["SF", "HG"]}, wrappers=["TimeLimit(4)"])
    assert solve(lambda _: 1, lake, steps=2_000).episode_return == 1


def test_ctrl_c_gives_the_best_so_far(capsys):
    def interrupting(observation, mask):
        if observation[0] == 50 and observation[1] == 2:
            os.kill(os.getpid(), signal.SIGINT) if not Path("sent").exists() else None
            Path("sent").touch()
        return lowest(observation, mask)

    solution = bx.solve(interrupting, bx.Env(Ladder, args={"length": 60}), steps=10**9)
    assert solution.is_interrupted and solution.episode_return == pytest.approx(played(Ladder(60), solution.actions))
    assert solution.episode_return > solution.policy_return and "was stopped after" in capsys.readouterr().err


def test_workers_give_what_solve_gives():
    env, options = bx.Env(Ladder, args={"length": 12}), [{"scale": scale} for scale in (1, -2, 3)]
    policy = untrained(env, bx.PPO(network=small()))
    found = bx.solve_all(policy, env, seeds=range(3), options=options, steps=300, workers=2, progress=False)
    alone = [solve(policy, env, seed=seed, options=each, steps=300) for seed, each in enumerate(options)]
    assert [(each.actions, each.episode_return) for each in found] == [(e.actions, e.episode_return) for e in alone]
    with pytest.raises(bx.BellmaxError, match=r"Instance 0: .*Search"):
        bx.solve_all(lambda _: 1, Bet, seeds=[0], progress=False)


def test_the_command_prints_a_line_of_json_for_each_instance(capsys):
    Path("shop.json").write_text('{"scale": 10}', encoding="utf-16")
    command = ["solve", "ladders:lowest", "--env", "ladders:Ladder", "--workers", "0"]
    assert main([*command, "--seed", "2", "--options", "shop.json"]) == 0
    assert json.loads(capsys.readouterr().out)["episode_return"] == pytest.approx(10 * best_return(2))
    assert main([*command, "--seed", "1", "3", "--env.constraints", "wear={per_episode=1}"]) == 3
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [(line["seed"], line["meets_limits"]) for line in lines] == [(1, False), (3, False)]

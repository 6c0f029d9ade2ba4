"""Workers, vector and compiled environments, and their faults."""

import re
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from environments import CompiledCounter, Counter, Masked, Mishap, Scripted
from helpers import SMALL, assert_same, random_steps

import bellmax as bx
from bellmax.envs import CartPole, Pendulum
from bellmax.envs.compiled.classic import PhysicalState


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("env", ["CartPole-v1", "Taxi-v4", lambda: Masked("method")])
def test_the_number_of_workers_never_changes_the_steps(env, monkeypatch):
    monkeypatch.setattr("bellmax.envs.make.WORTH_A_PROCESS", 1e-9)  # so that "auto" shares the work
    results = []
    for workers in (0, 3, "auto"):
        with bx.make_envs(env, num_envs=5, workers=workers) as envs:
            results.append(random_steps(envs, 60))
    assert_same(results[0], results[1])
    assert_same(results[0], results[2])
    assert len({str(results[0][0, index].observation) for index in range(5)}) == 5


@pytest.mark.parametrize(("compiled", "name"), [(CartPole(), "CartPole-v1"), (Pendulum(), "Pendulum-v1")])
def test_compiled_classics_match_gymnasium_step_by_step(compiled, name):
    env, step, ends = gym.make(name), jax.jit(compiled.step), 0
    assert (env.observation_space, env.action_space) == (compiled.observation_space, compiled.action_space)
    env.action_space.seed(0)
    for episode in range(6):
        (observation, _), done, time_step = env.reset(seed=episode), False, 0
        while not done:
            balancing = name == "CartPole-v1" and episode == 0  # to reach the time limit
            action = int(observation @ [0.1, 0.5, 5, 1] > 0) if balancing else env.action_space.sample()
            state, *ours = step(PhysicalState(jnp.float32(np.array(env.unwrapped.state)), time_step), action, None)
            observation, *theirs, _ = env.step(action)
            np.testing.assert_allclose(np.hstack(ours), np.hstack([observation, *theirs]), atol=2e-5, rtol=1e-5)
            done, time_step, ends = theirs[1] or theirs[2], state.time, ends + theirs[2]
    assert ends
    starts = jax.vmap(compiled.reset)(jax.random.split(jax.random.key(0), 2000))[1]
    theirs = [env.reset()[0] for _ in range(2000)]
    np.testing.assert_allclose(np.std(starts, 0), np.std(theirs, 0), rtol=0.08)


def test_faults_of_a_compiled_environment_are_named():
    class Poisoned(CompiledCounter):
        def step(self, state, action, key):
            state, observation, _, *rest = super().step(state, action, key)
            return state, observation, 1 / (state - 30.0), *rest

    with pytest.raises(bx.BellmaxError, match="Environment 0, step 30: the reward must be finite"):
        bx.train(
            bx.PPO(network=SMALL, rollout_steps=4, epochs=1), Poisoned(50), steps=1000, log_every=1000, progress=False
        )

    class Misshapen(CompiledCounter):
        observation_space = gym.spaces.Box(0, 1, (3,))

    with pytest.raises(bx.BellmaxError, match=r"observation must have shape \(3,\)"):
        bx.make_envs(Misshapen)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bx.make_envs(Counter(), num_envs=2), "Pass its class"),
        (lambda: bx.make_envs(lambda env=Counter(): env, num_envs=2), "same environment object"),  # noqa: B008
        (lambda: bx.make_envs("CartPol-v1"), "Did you mean: `CartPole`"),
        (lambda: bx.make_envs("environments:Countr"), "Did you mean 'Counter'"),
        (lambda: bx.make_envs("no_such_module:Env"), "no module 'no_such_module'"),
        (lambda: bx.make_envs(lambda: 3), "Expected a Gymnasium environment"),
        (lambda: bx.make_envs(Counter, num_envs=0), "num_envs must be"),
        (lambda: bx.make_envs(Counter, workers="many"), "workers must be"),
        (lambda: bx.make_envs(gym.make_vec("CartPole-v1", 2), num_envs=3), "ready batch has 2"),
        (lambda: bx.make_envs(bx.Env(Counter, mask_key="legal")), "mask_key is 'legal'"),
    ],
)
def test_a_wrong_environment_argument_is_explained(make, message):
    with pytest.raises(bx.BellmaxError, match=message):
        make()


def test_a_restored_vector_environment_starts_episodes_of_its_own_seed():
    def start_after_restoring(seed):
        envs = bx.make_envs(gym.make_vec("CartPole-v1", 2, "sync"))
        envs.reset(seed)
        with pytest.warns(bx.BellmaxWarning, match="starts new episodes"):
            envs.restore({"steps": 7, "attributes": []})
        return envs.step(np.zeros(2, int)).observation.tolist()

    assert start_after_restoring(1) == start_after_restoring(1) != start_after_restoring(2)


def test_a_vector_environment_that_cannot_pause_is_refused_with_the_fix():
    vector = gym.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point")
    vector.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    with pytest.raises(bx.BellmaxError, match="NEXT_STEP"):
        bx.make_envs(vector)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_surfaces_with_its_traceback_and_index(workers):
    def broken_sensor(*result):
        raise KeyError("sensor")

    envs = bx.make_envs(lambda: Scripted(broken_sensor), num_envs=2, workers=workers)
    with envs, pytest.raises(bx.BellmaxError, match=r"Environment 0, step 2.*KeyError") as caught:
        random_steps(envs, 3)
    assert "in broken_sensor" in str(caught.getrepr(style="native"))


@pytest.mark.parametrize(("hangs", "fate"), [(False, "died with exit code -9"), (True, "gave no answer in 2 s")])
def test_a_lost_worker_is_restarted_and_its_episode_teaches_nothing(hangs, fate, tmp_path):
    env = bx.Env(lambda: Mishap(Counter(), 7, tmp_path / "once", hangs), timeout=2)
    with bx.make_envs(env, workers=1) as envs, pytest.warns(bx.BellmaxWarning, match=fate):
        steps = random_steps(envs, 12)[:, 0]
    assert steps.observation[:, 0].tolist() == [0, 1, 2, 3, 4, 0, 1, 2, 0, 1, 2, 3, 4]
    assert np.flatnonzero(steps.first).tolist() == [0, 5, 8] and np.flatnonzero(steps.last).tolist() == [4, 12]


def test_a_simulators_own_process_ends_with_its_worker():
    class Simulator(Counter):
        def __init__(self):
            super().__init__()
            self.process = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])

        def reset(self, **options):
            return super().reset(**options)[0], {"pid": self.process.pid}

    with bx.make_envs(bx.Env(Simulator, info=("pid",)), workers=1) as envs:
        simulator = psutil.Process(int(envs.reset().info["pid"][0]))
    assert all(left.status() == psutil.STATUS_ZOMBIE for left in psutil.wait_procs([simulator], timeout=3)[1])


def test_a_compiled_environment_may_keep_a_key_in_its_state():
    class Keyed(CompiledCounter):
        def reset(self, key):
            return key, [0.0]

        def step(self, state, action, key):
            return jax.random.fold_in(state, 0), jax.random.uniform(state, (1,)), 0.0, False, False

    envs, fresh = bx.make_envs(Keyed), bx.make_envs(Keyed)
    random_steps(envs, 3)
    fresh.restore(envs.snapshot())
    assert_same(envs.step([0]), fresh.step([0]))


def test_restarts_have_a_limit():
    envs = bx.make_envs(bx.Env(lambda: Mishap(Counter(), 2), restarts=1), workers=1)
    with envs, pytest.warns(bx.BellmaxWarning), pytest.raises(bx.BellmaxError, match="after 1 restarts"):
        bx.evaluate(bx.Learner(bx.PPO(network=SMALL), envs.spec).policy, envs)


def test_a_script_without_a_main_guard_starts_workers_that_never_load_jax():
    Path("script.py").write_text("""
import sys, jax, gymnasium, bellmax as bx
print("started")
class Mine(gymnasium.Wrapper):
    def reset(self, **options):
        return self.env.reset(**options)[0], {"jax": "jax" in sys.modules}
gymnasium.register("Mine-v0", lambda: Mine(gymnasium.make("CartPole-v1")))
print(bx.make_envs(bx.Env("Mine-v0", info=("jax",)), num_envs=2, workers=2).reset().info)
""")
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=True)
    assert result.stdout == "started\n{'jax': array([0., 0.], dtype=float32)}\n" and not result.stderr


@pytest.mark.thorough
@pytest.mark.parametrize("ending", ["kill", "raise"])
def test_no_worker_outlives_its_parent(ending):
    script = """
import signal, bellmax as bx
from environments import Counter, Mishap
signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
envs = bx.make_envs(lambda: Mishap(Counter(), 1, "hanging", hangs=True), num_envs=2, workers=2)
envs.reset()
envs.step([0, 0])
"""
    parent = psutil.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL)
    while not Path("hanging").exists():
        assert parent.poll() is None
        time.sleep(0.05)
    workers = parent.children()
    named = [region.path for region in parent.memory_maps() if re.search("memfd:bellmax|/#|/dev/shm", region.path)]
    assert len(workers) == 2 and named and not any(map(Path.exists, map(Path, named)))
    parent.kill() if ending == "kill" else parent.terminate()
    parent.wait(10)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, timeout=5)[1])


@pytest.mark.parametrize("name", ["CartPole-v1", "Taxi-v4", "Hopper-v5", "bellmax.envs:Pendulum"])
@pytest.mark.parametrize("before", [3, 230])
def test_environments_return_to_a_snapshot(name, before):
    def go_on(envs):
        rng = np.random.default_rng(1)
        return [envs.step(envs.spec.layout.random(rng, 2)) for _ in range(220)]

    with bx.make_envs(name, num_envs=2) as envs, bx.make_envs(name, num_envs=2) as fresh:
        random_steps(envs, before)
        fresh.restore(envs.snapshot())
        assert_same(go_on(envs), go_on(fresh))


def test_an_environment_that_cannot_return_says_so_and_starts_anew():
    def make():  # It differs in the middle only, so the last observation matches by chance.
        return Scripted(lambda observation, *rest: (observation + np.random.default_rng().random(), *rest))

    envs, fresh = bx.make_envs(make), bx.make_envs(make)
    random_steps(envs, 3)
    with pytest.warns(bx.BellmaxWarning, match="start new episodes"):
        fresh.restore(envs.snapshot())
    assert fresh.step([0]).first.all()

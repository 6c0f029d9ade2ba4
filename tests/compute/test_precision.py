"""`jax_enable_x64` is the user's business, and changes nothing in Bellmax."""

import interrupted
import jax
import numpy as np
import pytest
import stored
from helpers import saved, small

import bellmax as bx
from bellmax.storage.names import fill

DQN = bx.DQN(network=small("gru"), warmup_steps=20, batch_size=8, sequence_length=2, learning_rate=1e-3)
RUNS = {
    "own modules": (bx.PPO(network=interrupted.OWN, learning_rate=1e-3, **interrupted.ON), interrupted.mixed, None),
    "replay": (DQN, "CartPole-v1", bx.Replay(capacity=99, prioritized=True, correction=0.5)),
    "host": (DQN, "CartPole-v1", bx.Replay(capacity=99, prioritized=True, correction=0.5, host=True)),
}


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.filterwarnings("error", "ignore::bellmax.errors.OutOfRangeWarning")
@pytest.mark.parametrize("name", RUNS)
def test_a_run_changes_between_the_modes_and_ends_alike(name):
    agent, env, replay = RUNS[name]

    def train(folder, until, wide):
        options = {"triggers": [bx.Every(until, lambda run: run.stop())], "resume": True, "progress": False}
        with jax.enable_x64(wide):
            bx.train(agent, env, steps=110, num_envs=2, replay=replay, run_dir=folder, **options)
            policy = bx.load_policy(folder, network=agent.network)
            policy.export("policy.stablehlo")
            return saved(policy), stored.probe(policy)

    for steps, wide in ((30, False), (70, True)):
        train("changing", steps, wide)
    ends = train("changing", 110, False), train("whole", 110, True)
    for changing, whole in zip(*map(jax.tree.leaves, ends), strict=True):
        np.testing.assert_allclose(changing, whole, atol=1e-5, strict=True)


def test_arrays_that_were_stored_in_64_bits_fill_a_state_of_32():
    filled = fill({"mean": np.zeros(1, np.float32)}, {"mean": np.float64([0.5])})
    assert filled["mean"].dtype == np.float32 and filled["mean"] == 0.5
    with pytest.raises(bx.BellmaxError, match=r"is int32\[1\], but here it must be float32\[1\]"):
        fill(filled, {"mean": np.int32([1])})

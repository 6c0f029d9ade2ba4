"""One set of rules holds for a rollout, wherever it is handed in."""

import numpy as np
import pytest
from gymnasium.spaces import Box

import bellmax as bx
from bellmax.data.specs import EnvSpec

SPEC = EnvSpec.of(Box(0, 1, (1,)), Box(0, 9, (2,), np.int32), masked=True)
TAKERS = {
    "learner": lambda: bx.Learner(bx.DQN(network=bx.Network(hidden=())), SPEC, replay=bx.Replay(capacity=99)).learn,
    "buffer": lambda: bx.ReplayBuffer(SPEC, replay=bx.Replay(capacity=99)).add,
    "dataset": lambda: bx.DatasetWriter("data-v0", SPEC),
}


def goes_on(rollout):
    rollout.steps.terminated[2, 1] = True


def out_of_range(rollout):
    rollout.action[2, 1, 0] = 10


def masked_out(rollout):
    rollout.action[2, 1, 1] = 7
    rollout.steps.mask[2, 1] = np.packbits(np.arange(20) != 17)


@pytest.mark.parametrize("taker", TAKERS)
def test_a_wrong_transition_is_refused_by_its_place_unless_it_is_a_reset(taker):
    take = TAKERS[taker]()
    for spoil, words in {goes_on: "goes on after", out_of_range: "outside", masked_out: "masked out"}.items():
        rollout = SPEC.blank_rollout(4, 2)
        rollout.steps.first[1:] = False
        spoil(rollout)
        with pytest.raises(bx.BellmaxError, match=f"at step 2 of environment 1, the .*{words}"):
            take(rollout)
        rollout.steps.first[3, 1] = True
        take(rollout)

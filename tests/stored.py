"""Makes the small run that stands for today's file formats. Run it once for each new version of a format:

    python tests/stored.py tests/data/formats/NAME

The folders of earlier versions are never changed.
"""

import json
import sys
from pathlib import Path

import numpy as np

import bellmax as bx

NETWORK = bx.Network(hidden=(3,), memory="lstm", memory_size=2, frames=2)
SHORT = {"network": NETWORK, "batch_size": 4, "sequence_length": 2, "rollout_steps": 8}
OFF = {**SHORT, "warmup_steps": 8, "burn_in": 1}
RUNS = {
    "ppo": (bx.PPO(**SHORT, epochs=1), "environments:Masked"),
    "reinforce": (
        bx.REINFORCE(network=bx.Network(hidden=(3,), memory="gru", memory_size=2), episodes=1),
        "CartPole-v1",
    ),
    "c51": (bx.C51(**OFF, atoms=3), "bellmax.envs:CartPole"),
    "sac": (bx.SAC(**OFF), "Pendulum-v1"),
    "ddpg": (bx.DDPG(**OFF), "Pendulum-v1"),
    "linucb": (bx.LinUCB(), "environments:Masked"),
}


def answers(policy):
    """The actions for a fixed sequence of observations."""
    rng, state, actions = np.random.default_rng(0), None, []
    for _ in range(8):
        space = policy.spec.observation
        observation = space.unflatten([rng.normal(size=leaf.shape) * 3 for leaf in space.leaves])
        action, state = policy.act(observation, state, mask=[1, 1, 0, 1] if policy.spec.masked else None)
        actions.append(action.tolist())
    return actions


if __name__ == "__main__":
    for name, (agent, env) in RUNS.items():
        folder = Path(sys.argv[1], name)
        replay = bx.Replay(capacity=20, prioritized=True) if hasattr(agent, "n_step") else None
        run = bx.train(agent, env, steps=24, num_envs=1, replay=replay, run_dir=folder, log_every=12)
        (folder / "answers.json").write_text(json.dumps(answers(run.policy)))
        (folder / ".lock").unlink(missing_ok=True)

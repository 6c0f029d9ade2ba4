"""Trains, saves, resumes, loads and exports with only the core installed.

`round_trip.py FOLDER 1` makes the runs, and a higher number extends them.
"""

import sys
from pathlib import Path

import bellmax as bx

folder = Path(sys.argv[1])
steps = 1500 * int(sys.argv[2])
runs = {
    "workers": (bx.PPO(), "CartPole-v1", {"workers": 2}),
    "compiled": (bx.DQN(network=bx.Network(memory="gru")), "bellmax.envs:CartPole", {}),
    "amounts": (bx.SAC(network=bx.Network(hidden=(32,))), "Pendulum-v1", {"replay": bx.Replay(prioritized=True)}),
}
for name, (agent, env, options) in runs.items():
    run = bx.train(agent, env, steps=steps, run_dir=folder / name, resume=True, **options)
    loaded = bx.load_policy(folder / name)
    loaded.export(folder / f"{name}.stablehlo")
    before, after = (bx.evaluate(policy, env, episodes=2).returns.tolist() for policy in (run.policy, loaded))
    assert run.steps >= steps and run.metrics["updates"] > 0 and before == after, name

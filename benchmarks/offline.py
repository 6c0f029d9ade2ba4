"""Records expert and mixed data, trains BC, CQL and IQL on it, and writes the table of docs/offline.md."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import minari
import numpy as np
from tables import write_row

import bellmax as bx

PAGE = Path(__file__).resolve().parents[1] / "docs/offline.md"
NARROW = bx.Network(hidden=(64, 64))
EXPERTS = {"CartPole-v1": (bx.PPO(), 60_000), "Pendulum-v1": (bx.SAC(network=NARROW), 15_000)}
RECORDED, UPDATES = 20_000, 10_000
EXPERT_SHARE = 0.2
"""Of the steps in the mixed data. The rest are uniformly random."""


def record(path: Path, env: str, shares: dict[bx.Policy, float], seed: int) -> float:
    """Returns the mean return of the episodes, all of which are whole."""
    with bx.make_envs(env, num_envs=4) as envs, bx.DatasetWriter(path, envs.spec) as writer:
        actor = bx.Actor(envs, seed=seed, observers=[writer])
        for policy, share in shares.items():
            steps = 0
            while steps < share * RECORDED:
                steps += actor.run(policy, episodes=4).valid.sum()
    return float(np.mean([episode.rewards.sum() for episode in minari.MinariDataset(path / "data")]))


def measure(env: str, seed: int, folder: Path) -> list[float]:
    def score(policy: bx.Policy) -> float:
        return float(bx.evaluate(policy, env, episodes=50, num_envs=25, seed=1000 + seed).returns.mean())

    def learned(agent: Any, data: str) -> float:
        return score(bx.train(agent, dataset=folder / data, steps=UPDATES, seed=seed, progress=False).policy)

    agent, steps = EXPERTS[env]
    expert = bx.train(agent, env, steps=steps, seed=seed, progress=False).policy
    random = bx.Learner(bx.SAC(network=NARROW), expert.spec).collect_policy  # still in its warm-up
    record(folder / "expert", env, {expert: 1}, seed)
    mixed_mean = record(folder / "mixed", env, {expert: EXPERT_SHARE, random: 1 - EXPERT_SHARE}, seed)
    bc, cql = bx.BC(network=NARROW), bx.CQL(network=NARROW)
    scores = [
        score(random),
        score(expert),
        learned(bc, "expert"),
        mixed_mean,
        learned(bc, "mixed"),
        learned(cql, "mixed"),
        learned(bx.IQL(network=NARROW), "mixed"),
    ]
    print(env, seed, np.round(scores), flush=True)
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(EXPERTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    arguments = parser.parse_args()
    for env in arguments.envs:
        with tempfile.TemporaryDirectory() as scratch:
            table = np.array([measure(env, seed, Path(scratch, str(seed))) for seed in arguments.seeds])
        write_row(
            PAGE, "results", env, [f"**{each.mean():.0f}** ({', '.join(f'{x:.0f}' for x in each)})" for each in table.T]
        )

"""A replay server, a collector and a learner as separate programs. Run each in a terminal of its own:

    python three_programs.py server [ADDRESS]    # starts a local Ray unless given one, and prints the address
    python three_programs.py collector ADDRESS   # as many as you like
    python three_programs.py learner ADDRESS [STEPS]

The server and the collectors run until you stop them. Any of the three can be killed and started again, and
goes on where it was. A local Ray ends with the server, and the others then need its new address.
"""

import contextlib
import secrets
import sys
import time
from pathlib import Path

import bellmax as bx

ENV = "CartPole-v1"
AGENT = bx.DQN(network=bx.Network(hidden=(64, 64)))


def server(address=None):
    with bx.make_envs(ENV) as envs:
        options = {"agent": AGENT, "replay": bx.Replay(capacity=100_000, prioritized=True), "address": address}
    with bx.ReplayServer("cartpole", envs.spec, checkpoint="table.checkpoint", **options) as table:
        print(table.address, flush=True)
        while True:
            time.sleep(10)
            print(table.statistics(), flush=True)


def collector(address):
    with bx.ReplayClient("cartpole", address=address, timeout=None) as table, bx.make_envs(ENV, num_envs=8) as envs:
        actor = bx.Actor(envs, seed=secrets.randbits(32), observers=[table.add])
        while True:
            actor.run(table.fetch_policy(), length=16)


def learner(address, steps=40_000):
    with bx.ReplayClient("cartpole", address=address, timeout=None) as table:
        learner, saved = bx.Learner(AGENT, table.spec, replay=table, steps=int(steps)), Path("learner.checkpoint")
        if saved.exists():
            bx.restore_checkpoint(saved, learner=learner)
        while learner.steps < int(steps):
            table.publish(learner.collect_policy)
            learner.update(50)
            bx.save_checkpoint(saved, learner=learner)
    print(f"{learner.steps} steps, score {bx.evaluate(learner.policy, ENV).returns.mean():.0f}")


if __name__ == "__main__":
    roles = {role.__name__: role for role in (server, collector, learner)}
    if not sys.argv[1:] or sys.argv[1] not in roles:
        sys.exit(__doc__)
    with contextlib.suppress(KeyboardInterrupt):
        roles[sys.argv[1]](*sys.argv[2:])

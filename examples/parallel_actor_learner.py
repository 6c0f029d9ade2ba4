"""PPO and SAC, driven by hand through an Actor and a Learner, on environments in worker processes."""

import bellmax as bx


def run(agent, env, steps, length):
    with bx.make_envs(env, num_envs=4, workers=2) as envs:
        learner = bx.Learner(agent, envs.spec, steps=steps, seed=0)
        actor = bx.Actor(envs, seed=0)
        while learner.steps < steps:
            learner.learn(actor.run(learner.collect_policy, length=length))
    score = bx.evaluate(learner.policy, env).returns.mean()
    print(f"{type(agent).__name__} on {env}: {score:.0f}")
    return score


assert run(bx.PPO(), "CartPole-v1", steps=60_000, length=256) > 400
assert run(bx.SAC(network=bx.Network(hidden=(64, 64))), "Pendulum-v1", steps=12_000, length=8) > -300

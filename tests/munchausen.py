"""The program of the first release's page "Writing an agent". It must run as it is, so never edit it."""

import jax
import jax.numpy as jnp

import bellmax as bx
from bellmax.agents import Batch, Exploration, OffPolicyAgent, QModel


class MunchausenDQN(OffPolicyAgent):
    temperature: float = 0.03
    bonus: float = 0.9
    epsilon: float | bx.Schedule = bx.Schedule(start=1.0, end=0.05, steps=5_000)

    def objection(self, spec):
        return None if len(spec.layout.sizes) == 1 and not spec.layout.amounts else "It needs one discrete action"

    def init(self, spec, key):
        model = QModel(self.network, spec, key)
        return {"online": self.trainable(model), "target": model}

    def model(self, state):
        return state["online"].model

    def exploration(self, clock):
        return Exploration(epsilon=clock.read(self.epsilon))

    def soft_value(self, values):
        return self.temperature * jax.nn.logsumexp(values.scores[..., 0, :] / self.temperature, axis=-1)

    def update(self, state, batch: Batch, clock, key):
        action = batch.action.discrete
        now = state["target"](batch.inputs, batch.legal)
        later = state["target"](batch.next_inputs, batch.next_legal)
        log_chance = jnp.clip(now.of(action) - self.soft_value(now), -1, 0)
        target = batch.reward + self.bonus * log_chance + batch.discount * self.soft_value(later)

        def loss(model):
            errors = target - model(batch.inputs, batch.legal).of(action)
            return batch.mean(errors**2), errors

        online, errors = self.descend(state["online"], loss, clock)
        state = {"online": online, "target": self.follow(state["target"], online.model, clock)}
        return state, {"value_loss": batch.mean(errors**2)}, errors


if __name__ == "__main__":
    network = bx.Network(hidden=(64,), memory="gru", memory_size=16)
    agent = MunchausenDQN(network=network, learning_rate=2e-3, target_rate=0.05, batch_size=64, sequence_length=4)
    replay = bx.Replay(capacity=20_000, prioritized=True)
    run = bx.train(agent, "CartPole-v1", steps=8_000, num_envs=4, workers=2, replay=replay)
    assert bx.evaluate(run.policy, "CartPole-v1").returns.mean() > 60  # random play gets about 22

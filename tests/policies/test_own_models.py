"""A model class that the user wrote is stored and loaded like their modules."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, runner

import bellmax as bx
from bellmax.agents import DeterministicModel, Exploration, OffPolicyAgent


class Shifted(DeterministicModel):
    """Adds a fixed and a learned offset to its action."""

    option_names = ("shift",)
    shift: float = eqx.field(static=True)
    offset: jnp.ndarray

    def __init__(self, network, spec, key, *, shift=0.0):
        super().__init__(network, spec, key)
        self.shift, self.offset = shift, jnp.zeros(())

    def greedy(self, features, legal):
        sample = super().greedy(features, legal)
        return sample._replace(continuous=sample.continuous + self.shift + self.offset)


class Forgetful(Shifted):
    option_names = ()


class Drifter(OffPolicyAgent):
    model_class = Shifted

    def init(self, spec, key):
        return self.trainable(self.model_class(self.network, spec, key, shift=0.25))

    def model(self, state):
        return state.model

    def exploration(self, clock):
        return Exploration(scale=jnp.float32(0.1))

    def update(self, state, batch, clock, key):
        state, _ = self.descend(state, lambda model: (batch.mean(model(batch.inputs)[..., 0]), None), clock)
        return state, {}, batch.reward


def train(agent=Drifter, steps=64, **options):
    return bx.train(agent(network=SMALL, warmup_steps=8), "Pendulum-v1", steps=steps, progress=False, **options)


def test_it_loads_with_its_class_and_with_no_other():
    policy, seen = train(run_dir="run").policy, np.float32([1, 0, 0])
    assert bx.load_policy("run", model=Shifted).act(seen)[0] == policy.act(seen)[0] > 0.3
    for model in (None, DeterministicModel):
        with pytest.raises(bx.BellmaxError, match=r"your own model class Shifted.*model=Shifted"):
            bx.load_policy("run", model=model)


@pytest.mark.thorough
def test_its_run_resumes_exports_and_starts_another():
    seen, options = np.float32([1, 0, 0]), {"run_dir": "cut", "resume": True}
    train(steps=32, triggers=[bx.Evaluate(32, episodes=1)], **options)
    with pytest.warns(bx.BellmaxWarning, match="Evaluate is not what it was"):
        resumed = train(triggers=[bx.Evaluate(32, episodes=2)], **options).policy
    assert resumed.act(seen)[0] == train().policy.act(seen)[0]
    assert train(start_from="cut", steps=1).policy.act(seen)[0] == pytest.approx(resumed.act(seen)[0], abs=0.01)
    bx.load_policy("cut", model=Shifted).export("policy.stablehlo")
    assert runner("policy.stablehlo")[0]({"observation": seen[None]})["action"][0] == pytest.approx(
        resumed.act(seen)[0]
    )


def test_one_that_would_load_differently_is_refused_before_the_first_step():
    class Careless(Drifter):
        model_class = Forgetful

    with pytest.raises(bx.BellmaxError, match=r"its shift would differ.*option_names"):
        train(Careless, run_dir="run")

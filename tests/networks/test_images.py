"""Every pixel counts, at any size and in any layout."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from tasks import Quiz

import bellmax as bx
from bellmax.data.specs import EnvSpec
from bellmax.networks.encoders import Encoder
from bellmax.networks.rules import with_rules


def spec_of(shape, dtype=np.float32):
    return with_rules(EnvSpec.of(Box(0, 1, shape, dtype), Discrete(2)), bx.Network())


@pytest.mark.parametrize(
    ("shape", "dtype", "height_axis"),
    [
        ((64, 64, 3), np.uint8, 0),
        ((3, 64, 48), np.float32, 1),
        ((4, 84, 84), np.uint8, 1),
        ((4, 96, 96, 3), np.uint8, 1),
        ((4, 3, 40, 50), np.uint8, 2),
        ((32, 20), np.float64, 0),
        ((7, 7, 20), np.uint8, 0),
        ((20, 9, 9), bool, 1),
    ],
)
def test_the_layout_is_found(shape, dtype, height_axis):
    (encoding,) = spec_of(shape, dtype).rules.encodings
    assert (encoding.encoder, encoding.height_axis) == ("image", height_axis)


@pytest.mark.parametrize(
    ("low", "shape", "encoder"),
    [
        (-1, (16, 22), "numbers"),
        (-np.inf, (200, 30), "numbers"),
        (0, (16, 22), "image"),
        (-1, (28, 28), "image"),
        (-1, (48, 64), "image"),
        (-1, (16, 22, 3), "image"),
    ],
)
def test_a_narrow_oblong_of_signed_numbers_is_a_table(low, shape, encoder):
    (encoding,) = with_rules(EnvSpec.of(Box(low, 1, shape), Discrete(2)), bx.Network()).rules.encodings
    assert encoding.encoder == encoder


@pytest.mark.parametrize("shape", [(64, 64, 1), (2, 37, 83), (2, 41, 36, 3), (17, 16), (35, 150)])
def test_every_pixel_reaches_the_output(shape):
    @jax.jit
    def gradient():
        encoder = Encoder(bx.Network(), spec_of(shape), jax.random.key(0))
        positive = jax.tree.map(jnp.ones_like, encoder)  # So no ReLU hides a path.
        return jax.grad(lambda pixels: positive(pixels, (1,)).pooled.sum())(jnp.ones((1, *shape)))

    assert (gradient() > 0).all()


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.parametrize(("shape", "dtype", "bright"), [((64, 64, 1), np.uint8, 3), ((42, 42), np.float32, 1e-6)])
def test_a_faint_mark_in_the_last_rows_is_learned(shape, dtype, bright, optimized):
    def show(answer):
        image = np.zeros(shape)
        image[-2:, 10 * answer : 10 * answer + 8] = bright
        return image

    agent = bx.DQN(warmup_steps=200, batch_size=16)
    run = bx.train(agent, lambda: Quiz(Box(0, 255, shape, dtype), show), steps=1_500, progress=False)
    assert run.policy.act_batch(np.array([show(answer) for answer in range(4)], dtype))[0].tolist() == [0, 1, 2, 3]


class Passing(Quiz):
    """A square moves for one step, and only the two frames together tell which way."""

    def __init__(self):
        super().__init__(Box(0, 255, (36, 36), np.uint8))

    def reset(self, *, seed=None, options=None):
        super(Quiz, self).reset(seed=seed)
        self.answer, self.place, self.has_moved = self.np_random.integers(4), self.np_random.integers(3, 6, 2), False
        return self.frame(), {}

    def frame(self):
        return np.kron(np.outer(*(np.arange(9) == at for at in self.place)), np.full((4, 4), 200)).astype(np.uint8)

    def step(self, action):
        if self.has_moved:
            return self.frame(), float(action == self.answer), True, False, {}
        self.place, self.has_moved = self.place + [(0, 1), (1, 0), (0, -1), (-1, 0)][self.answer], True
        return self.frame(), 0.0, False, False, {}


def own_layers(spec, key):
    first, second = jax.random.split(key)
    layers = [eqx.nn.Lambda(lambda x: x / 255), eqx.nn.Conv2d(2, 16, 4, 4, key=first), eqx.nn.Lambda(jax.nn.relu)]
    return eqx.nn.Sequential(
        [*layers, eqx.nn.Conv2d(16, 16, 3, key=second), eqx.nn.Lambda(jax.nn.relu), eqx.nn.Lambda(jnp.ravel)]
    )


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.parametrize("encoders", [{}, {"observation": own_layers}], ids=["ours", "the user's"])
def test_motion_is_learned_from_stacked_frames(encoders, optimized):
    agent = bx.PPO(network=bx.Network(frames=2, encoders=encoders), rollout_steps=64, epochs=4, learning_rate=1e-3)
    run = bx.train(agent, Passing, steps=16_000, progress=False)
    assert bx.evaluate(run.policy, Passing, episodes=200).returns.mean() > 0.9

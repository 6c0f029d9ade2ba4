"""Returns, distributions and moments against TF-Agents' values, naive loops and known answers."""

import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import bellmax as bx
from bellmax.compute.keys import next_key, split
from bellmax.maths import returns
from bellmax.maths.distributions import Categorical, Normal, masked_scores
from bellmax.maths.moments import Moments, Normalizer
from bellmax.maths.returns import Transitions
from bellmax.maths.schedules import Clock

TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}


def reference(name):
    data = json.loads((Path(__file__).parents[1] / "data/reference" / f"{name}.json").read_text())
    values = {**data["inputs"], **data["outputs"]}
    return {key: value if key == "batches" else jnp.asarray(value) for key, value in values.items()}


def all_valid(reward, discount):
    return Transitions(reward, discount, jnp.ones(reward.shape, bool))


def test_gae_matches_tf_agents():
    r = reference("gae")
    values = jnp.concatenate([r["values"], r["final_value"][None]])
    found = returns.advantages(all_valid(r["rewards"], r["discounts"]), values, r["td_lambda"])
    assert_allclose(found, r["advantages"], **TOLERANCE)


def test_discounted_returns_match_tf_agents():
    r = reference("discounted_return")
    values = jnp.zeros((7, 2)).at[-1].set(r["final_value"])
    assert_allclose(returns.advantages(all_valid(r["rewards"], r["discounts"]), values, 1.0), r["returns"], **TOLERANCE)
    assert_allclose(returns.discounted_sums(r["rewards"], r["discounts"]), r["returns_without_bootstrap"], **TOLERANCE)


def test_n_step_matches_tf_agents():
    r = reference("n_step_transition")
    found, _ = returns.n_step(all_valid(r["rewards"].T[:3], r["gamma"] * r["discounts"].T[:3]), 3)
    assert_allclose(found.reward[0], r["reward"], **TOLERANCE)
    assert_allclose(found.discount[0], r["gamma"] * r["discount"], **TOLERANCE)


def test_projection_matches_tf_agents():
    r = reference("c51_projection")
    assert_allclose(returns.project(r["supports"], r["weights"], r["target_support"]), r["projected"], **TOLERANCE)


def test_terminal_rewards_project_onto_single_atoms():
    locations = jnp.array([0.0, 5.0, 9.0])[:, None] + jnp.zeros(11)
    projected = returns.project(locations, jnp.full((3, 11), 1 / 11), jnp.linspace(-5, 5, 11))
    assert_allclose(projected, np.eye(11)[[5, 10, 10]], **TOLERANCE)


def test_categoricals_match_tf_agents():
    r = reference("categorical_entropy")
    assert_allclose(Categorical(r["logits_p"][:, None]).entropy(), r["entropy"], **TOLERANCE)
    r = reference("categorical_kl")
    assert_allclose(Categorical(r["logits_p"][:, None]).kl(Categorical(r["logits_q"][:, None])), r["kl"], **TOLERANCE)


def test_normals_match_tf_agents():
    r = reference("diag_normal_entropy")
    assert_allclose(Normal(r["loc_p"], jnp.log(r["scale_p"])).entropy(), r["entropy"], **TOLERANCE)
    r = reference("diag_normal_kl")
    p, q = (Normal(r[f"loc_{name}"], jnp.log(r[f"scale_{name}"])) for name in "pq")
    assert_allclose(p.kl(q), r["kl"], **TOLERANCE)
    r = reference("tanh_normal_log_prob")
    centre, radius = (r["high"] + r["low"]) / 2, np.asarray(r["high"] - r["low"]) / 2
    squashed = Normal(r["loc"], jnp.log(r["scale"]), np.True_, radius)
    assert_allclose(squashed.log_prob(jnp.arctanh((r["action"] - centre) / radius)), r["log_prob"], **TOLERANCE)


def test_moments_match_tf_agents():
    r, moments = reference("streaming_normalizer"), Moments.empty((2,))
    for batch, mean, variance in zip(r["batches"], r["mean"], r["variance"], strict=True):
        padded = jnp.array([*batch, [1e6, 1e6]])
        moments = moments.updated(padded, jnp.arange(len(padded)) < len(batch))
        assert_allclose([moments.mean, moments.variance], [mean, variance], **TOLERANCE)
    normalizer = Normalizer(epsilon=float(r["variance_epsilon"]), limit=float(r["clip_value"]))
    assert_allclose(moments.normalize(r["query"], normalizer), r["normalized"], **TOLERANCE)


@given(st.integers(0, 2**32), st.integers(1, 4))
def test_traces_match_naive_loops(seed, n):
    rng = np.random.default_rng(seed)
    reward, values = rng.normal(size=(8, 1)), rng.normal(size=(9, 1))
    discount, valid = 0.9 * (rng.random((8, 1)) < 0.8), rng.random((8, 1)) < 0.8
    transitions = Transitions(*map(jnp.asarray, (reward, discount, valid)))
    advantages = jax.jit(returns.advantages)(transitions, jnp.asarray(values), 0.7)
    summed, arrival = jax.jit(returns.n_step, static_argnums=1)(transitions, n)
    for start in range(9 - n):
        end = next((t for t in range(start, 8) if not valid[t, 0]), 8)
        errors = reward + discount * values[1:] - values[:-1]
        expected = sum(np.prod(0.7 * discount[start:t]) * errors[t, 0] for t in range(start, end))
        assert_allclose(advantages[start, 0], expected, **TOLERANCE)
        end = min(end, start + n)
        expected = sum(np.prod(discount[start:t]) * reward[t, 0] for t in range(start, end))
        found = (summed.reward[start, 0], summed.discount[start, 0], arrival[start, 0])
        assert_allclose(found, (expected, np.prod(discount[start:end]), end), **TOLERANCE)


def test_three_legal_among_65536_logits():
    logits, legal = jnp.linspace(-50, 50, 65536), np.zeros(65536, bool)
    legal[[3, 30_000, 65_000]] = True
    logits = jnp.where(legal, -40.0, logits)

    def masked(logits):
        return Categorical(masked_scores(logits, legal, (65536,)))

    def everything(logits):
        p = masked(logits)
        return p.entropy() + p.kl(masked(-2 * logits)) + p.log_prob(jnp.array([3]))

    assert_allclose(masked(logits).entropy(), math.log(3), **TOLERANCE)
    value, gradient = jax.value_and_grad(everything)(logits)
    assert np.isfinite(value) and np.isfinite(gradient).all()
    assert not gradient[~legal].any() and gradient[legal].all()


def test_uneven_masked_choices_are_drawn_by_their_probabilities():
    scores = jnp.log(jnp.array([1.0, 3, 1, 5, 2, 1]))
    distribution = Categorical(masked_scores(scores, np.array([1, 1, 1, 0, 1, 1], bool), (2, 4)))
    drawn = np.asarray(jax.vmap(distribution.sample)(jax.random.split(jax.random.key(0), 20_000)))
    assert_allclose(np.bincount(drawn[:, 0]) / 20_000, [0.25, 0.75], atol=0.015)
    assert_allclose(np.bincount(drawn[:, 1]) / 20_000, [0.25, 0, 0.5, 0.25], atol=0.015)


@pytest.mark.parametrize(("radius", "expected"), [(1.0, 21.695), (2.0, 21.695 - math.log(2))])
def test_a_saturated_tanh_keeps_its_density(radius, expected):
    def log_density(mean):
        return Normal(mean, jnp.zeros(1), np.True_, radius).log_prob(mean)

    value, gradient = jax.value_and_grad(log_density)(jnp.array([12.0]))
    assert value == pytest.approx(expected, abs=1e-3) and np.isfinite(gradient).all()


def test_squashed_entropy_matches_integration():
    normal = scipy.stats.norm(0.7, 0.8)
    expected = normal.entropy() + normal.expect(lambda u: np.log(3 / np.cosh(u) ** 2), lb=-10, ub=10)
    assert Normal(jnp.array([0.7]), jnp.log(jnp.array([0.8])), np.True_, 3.0).entropy() == pytest.approx(
        expected, abs=1e-3
    )


def test_derived_keys_give_unrelated_numbers():
    def draws(data, _):
        data, key = next_key(data)
        keys = [part for branch in split(key, 4) for part in (branch, *split(branch, 3))]
        return data, jnp.stack([jax.random.normal(key) for key in keys])

    near_the_wrap = np.uint32([0, 2**32 - 100])
    numbers = np.asarray(jax.lax.scan(draws, near_the_wrap, length=20_000)[1])
    together = np.corrcoef(np.hstack([numbers[1:], numbers[:-1]]).T)
    assert np.abs(together - np.eye(32)).max() < 0.03
    assert scipy.stats.kstest(numbers.ravel(), "norm").pvalue > 0.001


def test_schedules():
    schedule = bx.Schedule(start=1.0, end=0.2, share=0.5)
    assert_allclose(
        [Clock.at(steps, 100).read(schedule) for steps in (0, 25, 50, 900)], [1, 0.6, 0.2, 0.2], **TOLERANCE
    )
    assert Clock.at(10**6).read(schedule) == 1
    cosine = bx.Schedule(start=1.0, steps=90, shape="cosine")
    assert_allclose([Clock.at(steps).read(cosine) for steps in (0, 30, 45, 90)], [1, 0.75, 0.5, 0], **TOLERANCE)

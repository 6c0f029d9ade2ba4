"""Which first rewards make a run explore."""

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box

from bellmax.data import spaces
from bellmax.data.experience import Rollout, TimeStep
from bellmax.exploration.payoffs import FirstRewards, Payoff

ROWS, COLUMNS, LENGTH = 400, 4, 20
rng = np.random.default_rng(0)
SHAPE = (ROWS + 1, COLUMNS)
TIME = np.broadcast_to(np.arange(ROWS + 1)[:, None] % (LENGTH + 1), SHAPE)
LAST = TIME == LENGTH
ACTION = rng.uniform(-1, 1, (*SHAPE, 3))
LEVELS = np.round(10 * ACTION[..., :1].repeat(3, -1))
COIN, SIZES = rng.random(SHAPE) < 0.5, rng.random(SHAPE)
WALK = rng.normal(size=SHAPE).cumsum(0)
EARLY = (np.arange(ROWS + 1) < 200)[:, None]
ONCE = (np.arange(ROWS + 1) == 50)[:, None] & (np.arange(COLUMNS) == 0)


def awaited(reward, terminates=False, action=ACTION):
    reward = np.float32(reward * (TIME > 0))
    steps = TimeStep(None, reward, TIME == 0, LAST & terminates, LAST & (not terminates))
    first = FirstRewards.empty(spaces.from_gymnasium(Box(-1, 1, (3,)), "action"))
    for start in range(0, ROWS, 100):
        first = first.updated(Rollout(steps[start : start + 101], np.float32(action[start + 1 : start + 101])))
        assert first.is_complete == (start >= 200)
    return jax.device_get(first).awaited_payoff()


@pytest.mark.parametrize("unit", [1e-25, 1, 1e25])
@pytest.mark.parametrize(
    ("reward", "terminates", "action", "expected"),
    [
        pytest.param(0.0, True, ACTION, (0, False, False), id="nothing"),
        pytest.param(1.0 * ONCE, False, ACTION, (0, False, False), id="one lucky episode"),
        pytest.param(-1.0 * ONCE, False, ACTION, (0, False, False), id="one unlucky episode"),
        pytest.param(-(ACTION**2).sum(-1) * (0.9 + SIZES / 5), False, ACTION, (0, False, True), id="metered effort"),
        pytest.param(-1.0, False, ACTION, (-1, True, True), id="a cost of time"),
        pytest.param(-1.0, True, ACTION, (-1, False, True), id="a cost of time that pits end"),
        pytest.param(-1.0 * COIN, True, ACTION, (0, False, True), id="one dear action"),
        pytest.param(-1.0 * COIN * EARLY, True, ACTION, (0, False, True), id="one dear action, soon given up"),
        pytest.param(-np.cos(LEVELS[..., 0]) - 1, False, LEVELS, (0, False, True), id="a price list"),
        pytest.param(-(ACTION**2 @ [1, 2, 0]) - 0.1, False, ACTION, (0, False, True), id="effort"),
        pytest.param(-np.abs(ACTION).sum(-1) - 50 * LAST, True, ACTION, None, id="effort and a final score"),
        pytest.param(-1.0 * LAST, True, ACTION, None, id="a penalty for failing"),
        pytest.param(-1.0 * (SIZES < 0.03), False, ACTION, None, id="occasional breakdowns"),
        pytest.param(1.0, True, ACTION, None, id="a reward for surviving"),
        pytest.param(1.0 * COIN, False, ACTION, None, id="frequent gains"),
        pytest.param(1.0 * LAST * COIN + ONCE, True, ACTION, None, id="a gain in every other episode"),
        pytest.param(-1.0 * (np.median(WALK, 0) < WALK), False, ACTION, None, id="a cost of a state"),
        pytest.param(
            -(ACTION**2).sum(-1) - 0.5 * (np.median(WALK, 0) < WALK),
            False,
            ACTION,
            None,
            id="a cost of a state under effort",
        ),
        pytest.param(-SIZES * COIN, True, ACTION, None, id="costs of a schedule"),
        pytest.param(-SIZES * LAST, True, ACTION, None, id="a final score"),
    ],
)
def test_only_rewards_that_say_little_await_a_payoff_in_any_unit(reward, terminates, action, expected, unit):
    payoff = awaited(unit * reward, terminates, action)
    assert (payoff and (pytest.approx(payoff.level / unit), *payoff[2:])) == expected


def test_a_stay_at_the_goal_is_one_payoff_and_a_reset_is_none():
    reward = np.float32([[-1, -1, 0, 0, -1, 0, 0, -1, -1]]).T
    first, terminated = (np.arange(9)[:, None] == row for row in (6, 8))
    rollout = Rollout(TimeStep(None, reward, first, terminated, False), None)
    payoffs = Payoff(), Payoff(level=-1), Payoff(level=-1, by_termination=True)
    assert [each.payoffs_in(rollout).sum() for each in payoffs] == [0, 2, 3]

"""A whole job: a simulator in its own units, a curriculum, validation, tuning, export, and a rule to beat."""

from pathlib import Path

import gymnasium as gym
import jax
import numpy as np

import bellmax as bx

WEEK = np.array([0.6, 0.7, 0.8, 0.9, 1.3, 1.9, 0.8])


class Bakery(gym.Env):
    """Each evening, order trays of 50 loaves for the next day. Bread keeps for two days, and pays in cents."""

    observation_space = gym.spaces.Dict(
        loaves=gym.spaces.Box(0, 10_000, (), np.int32),
        usual_sales=gym.spaces.Box(0, 10_000, ()),
        tomorrow=gym.spaces.Discrete(7),
    )
    action_space = gym.spaces.Discrete(16)
    volatility = 0.25

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.usual = self.np_random.choice(options["shops"])
        self.day = self.left = self.asked = self.sold = 0
        return self.observe(), {}

    def observe(self):
        return {"loaves": self.left, "usual_sales": self.usual, "tomorrow": self.day % 7}

    def step(self, trays):
        fresh = 50 * int(trays)
        demand = round(self.usual * WEEK[self.day % 7] * self.np_random.lognormal(0, self.volatility))
        sold = min(demand, self.left + fresh)
        self.left = min(fresh, self.left + fresh - sold)  # Yesterday's loaves sell first, and the rest of them spoil.
        self.day, self.asked, self.sold = self.day + 1, self.asked + demand, self.sold + sold
        info = {"served": self.sold / self.asked}
        return self.observe(), 300.0 * sold - 180.0 * fresh, False, self.day == 28, info


def shops(*usual_sales):
    return bx.Env(Bakery, reset_options={"shops": usual_sales}, info=("served",))


def profit(decide, usual_sales):
    """Mean dollars in four weeks, on the same days for every way of deciding."""
    env, cents = Bakery(), 0
    for seed in range(100):
        observation, ended = env.reset(seed=seed, options={"shops": usual_sales})[0], False
        while not ended:
            observation, reward, _, ended, _ = env.step(decide(observation))
            cents += reward
    return cents / 100 / 100


def top_up(days):
    """The rule: order up to so many days of usual sales."""
    return lambda seen: np.clip(round((days * seen["usual_sales"] - seen["loaves"]) / 50), 0, 15)


STEPS = 30_000
TRAINING, VALIDATION, TEST = (120, 180, 240, 300), (150, 270), (135, 210, 285)


def curriculum(run):
    """Demand is calm at first, and as wild as the real one from halfway on."""
    run.envs.set_attr("volatility", Bakery.volatility * min(2 * run.steps / STEPS, 1))


validation = bx.Evaluate(STEPS // 5, env=shops(*VALIDATION), name="validation")
triggers = [validation, bx.Every(1_000, curriculum)]
space = {"learning_rate.start": {"low": 5e-4, "high": 5e-3, "log": True}, "gamma": [0.5, 0.8, 0.95]}
study = bx.tune(bx.PPO(), shops(*TRAINING), steps=STEPS, triggers=triggers, space=space, trials=4, repeats=2)

run = bx.train(**study.arguments | {"steps": 4 * STEPS}, run_dir="runs/bakery", resume=True)
print(f"It serves {run.metrics['validation_info/served']:.0%} of the customers of the validation shops.")
bx.load_policy("runs/bakery/best-validation.policy").export("runs/bakery/orders.stablehlo")

# From here on, Bellmax is not needed.
program = jax.jit(jax.export.deserialize(bytearray(Path("runs/bakery/orders.stablehlo").read_bytes())).call)
DTYPES = {"loaves": np.int32, "usual_sales": np.float32, "tomorrow": np.int32}


def exported(seen):
    return program({f"observation.{key}": np.array([seen[key]], dtype) for key, dtype in DTYPES.items()})["action"][0]


days = max(np.arange(0.8, 2.0, 0.1), key=lambda days: profit(top_up(days), TRAINING))
learned, ruled = profit(exported, TEST), profit(top_up(days), TEST)
print(f"In new shops the policy earns ${learned:,.0f}, and the rule of stocking {days:.1f} days ${ruled:,.0f}.")
assert learned > ruled

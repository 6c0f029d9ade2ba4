"""Tables of past decisions for the tests."""

import numpy as np
import pandas as pd

import bellmax as bx

OFFERS = np.array(["Coupon", "free, fast shipping", "NA"])
COLUMNS = {"action": "offer", "reward": "spent", "propensity": "chance"}


def means(rows):
    age, is_north = rows["age"].fillna(10), rows["region"] == "north"
    return np.stack([age / 40, 2.0 * is_north, 0.9 + 0 * age], -1)


def decisions(count, seed=0, rarest=0.1):
    """Coupons went mostly to the old, who also spend more on them."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {"age": rng.uniform(18, 70, count).round(2), "region": rng.choice(["north", "007", "NA"], count)}
    )
    rows.loc[rng.random(count) < 0.1, "age"] = None
    chances = np.where((rows["age"] > 45).to_numpy()[:, None], [0.8 - rarest, rarest, 0.2], [0.2, rarest, 0.8 - rarest])
    arm = (rng.random((count, 1)) > chances.cumsum(1)).sum(1)
    taken = np.arange(count), arm
    spent = (means(rows)[taken] + rng.normal(0, 0.3, count)).round(4)
    return rows.assign(offer=OFFERS[arm], spent=spent, chance=chances[taken].round(4))


def trial(context, mean_rewards, noise=0.3, seed=0):
    """A uniform test of the offers 0, 1 and so on, which pay `mean_rewards[row, offer]`."""
    rng = np.random.default_rng(seed)
    count, offers = mean_rewards.shape
    offer = rng.integers(offers, size=count)
    spent = mean_rewards[np.arange(count), offer] + rng.normal(0, noise, count)
    return pd.DataFrame(context).assign(offer=offer, spent=spent, chance=1 / offers)


def log_of(table, **changes):
    return bx.Log(table, **COLUMNS | {"folds": 0} | changes)


def learned(table, agent=None, **options):
    log = table if isinstance(table, bx.Log) else log_of(table)
    return bx.train(agent or bx.LinUCB(), dataset=log, progress=False, **options).policy


def true_value(policy):
    rows = decisions(100_000, seed=99)
    return (means(rows) * (policy.act_batch(rows)[0][:, None] == OFFERS)).sum(1).mean()

"""Every combination of agent, action, memory, mask, set, replay and environment."""

import dataclasses
import functools
import itertools
from pathlib import Path

import jax
import numpy as np
import pytest
import support
from gymnasium.spaces import Box, MultiDiscrete

import bellmax as bx
from bellmax.acting.steps import ActingState, CollectorState, collect
from bellmax.agents.catalog import AGENTS
from bellmax.compute.keys import seed_key
from bellmax.envs import RandomEnv
from bellmax.learning.setup import Setup, final_agent
from bellmax.learning.updates import update_for
from bellmax.maths.schedules import Clock
from bellmax.replay.store import Inlet


@functools.cache
def envs_of(action, masked, kind, sets):
    with support.Cell("", action, "", masked, None, kind, sets).make_envs() as envs:
        return envs


def traced_cells():
    """Each change traces a cover of all pairs of features. The rest of the product waits for `make test-thorough`."""
    compiled = [cell for cell in support.CELLS if cell.kind == "compiled"]
    cover = support.pairwise_cover(compiled)
    return [pytest.param(cell, marks=[] if cell in cover else [pytest.mark.long]) for cell in compiled]


@pytest.mark.thorough
@pytest.mark.every_case
@pytest.mark.parametrize("cell", traced_cells(), ids=str)
def test_every_cell_traces(cell):
    """Programs depend on an environment through its spec alone, so one trace stands for all kinds."""
    envs, agent, key = (
        envs_of(cell.action, cell.masked, "compiled", cell.sets),
        final_agent(cell.make_agent()),
        seed_key(0, ""),
    )
    for kind in support.KINDS:
        envs.spec.require_same(envs_of(cell.action, cell.masked, kind, cell.sets).spec, "compiled", kind)
    update = update_for(Setup.chosen_for(agent, envs.spec, cell.make_replay()))

    def one_round():
        state = update.init(key, Clock.at(0))
        function = update.exploring(state)
        start = CollectorState(
            envs.state, envs.spec.blank_step((2,)), ActingState(function.blank_state(2), key), budget=np.int32(9)
        )
        _, rollout, _ = collect(function, envs, 8, start)
        inlet = None
        if cell.replay:
            tail = np.zeros((update.ring.window - 1, 2), np.uint32)
            inlet = Inlet(update.ring.empty(rollout), tail, np.zeros(2, bool))
        return state, update.learn(state, inlet, rollout)[0]

    before, after = jax.eval_shape(one_round)
    assert jax.tree.leaves(before) == jax.tree.leaves(after)


@pytest.mark.thorough
@pytest.mark.parametrize("cell", support.pairwise_cover(), ids=str)
def test_a_pairwise_cover_trains(cell):
    with cell.make_envs() as envs:
        agent, options = cell.make_agent(), {"replay": cell.make_replay()}
        if agent.offline:
            with bx.DatasetWriter("data", envs.spec) as writer:
                writer(bx.Actor(envs).run(bx.Learner(agent, envs.spec, **options).collect_policy, length=12))
            options = {"dataset": "data", "replay": dataclasses.replace(options["replay"], capacity=None)}
        run = bx.train(agent, envs, steps=150, progress=False, **options)
        assert run.metrics["updates"] > 0 and np.isfinite(list(run.metrics.values())).all()
    run.policy.save("cell.policy")
    assert bx.load_policy("cell.policy").spec == envs.spec


@pytest.mark.parametrize(
    ("agent", "action"), [pair for pair in itertools.product(AGENTS, support.ACTIONS) if not support.fits(*pair)]
)
def test_a_pairing_without_meaning_names_the_agents_that_fit(agent, action):
    with pytest.raises(bx.BellmaxError, match=r"does not fit.*Agents that fit: PPO, REINFORCE.*SAC"):
        bx.Learner(AGENTS[agent](), support.spec_of(action))


@pytest.mark.parametrize("agent", [bx.C51(), bx.DQN(joint=True)])
def test_a_joint_head_that_is_too_large_is_refused(agent):
    with pytest.raises(bx.BellmaxError, match=r"joint head.*4,096.*Agents that fit: PPO, REINFORCE, DQN, SAC"):
        bx.train(agent, lambda: RandomEnv(Box(0, 1), MultiDiscrete([65536, 65536])), steps=1)


@pytest.mark.parametrize(
    ("agent", "words"),
    [
        (bx.LinUCB(), "its only set can be its arms, without links"),
        (bx.DQN(joint=True), r"joint head cannot follow Env\(choices=\)"),
        (bx.PPO(network=bx.Network(frames=2)), "sets cannot stack frames"),
        (bx.TD3(), "TD3 does not fit"),
    ],
)
def test_what_has_no_meaning_for_a_choice_among_things_is_refused(agent, words):
    with pytest.raises(bx.BellmaxError, match=words):
        bx.Learner(agent, support.spec_of("one choice", sets=True))


def test_the_manual_shows_this_table():
    assert support.table() in (Path(__file__).parents[2] / "docs/agents.md").read_text()

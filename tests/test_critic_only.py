"""--critic-only"""

import json

import numpy as np
import pytest
import torch
from helpers import ROOT, fresh, python, same, saved_state, summary, train

import ppo_continuous_action as ppo
import sac_continuous_action as sac
from onefile_rl import cli

NESTED = {"env_id": "toy_envs:Nested-v0", "critic_only": ("a",)}  # t counts, a is one-hot (0, 1), and m is 1 2 3 4.


def test_hidden_entries_come_last_and_have_no_history(script):
    env = script.Env(script.Args(**NESTED, obs_history=2), 0)
    assert env.reset(0).tolist() == [0, 1, 2, 3, 4, 0, 0, 1, 2, 3, 4, 0, 1]
    env.step(np.array([0.25]))
    assert env.step(np.array([0.5]))[0].tolist() == [1, 1, 2, 3, 4, 0.5, 2, 1, 2, 3, 4, 0, 1]
    assert (env.spaces.obs_dim, env.spaces.critic_only_dim) == (11, 2)


def test_they_reach_the_critics_and_not_the_policy():
    obs = torch.randn(5, 7, requires_grad=True)
    agent, state = fresh(ppo, **NESTED)[0].agent, fresh(sac, **NESTED)[0]

    def reads(output):
        return torch.autograd.grad(output.square().sum(), obs)[0].any(dim=0).tolist()

    assert reads(agent.mean(obs)) == reads(state.agent.sample(obs)[0]) == [True] * 5 + [False] * 2
    assert all(reads(agent.value(obs))) and all(reads(state.critics(obs, torch.zeros(5, 1))[0]))


def test_the_deployed_policy_takes_the_other_entries_alone(script):
    folder = train(script, **NESTED, env_kwargs={"offset": 5})
    state, _ = fresh(script, **NESTED)
    state.agent.load_state_dict(saved_state(folder)["agent"])
    obs = state.agent.normalize(torch.tensor([[6, 1, 2, 3, 4, 9, 9]]))
    as_in_training = state.agent.mean(obs) if script is ppo else state.agent.act(obs, noise=0.0)
    assert torch.equal(script.load_policy(folder)(torch.tensor([[6, 1, 2, 3, 4]])), as_in_training)


def test_a_run_resumes_exactly_under_workers(script):
    flags = NESTED | {"anneal_lr": False}
    whole, resumed = train(script, **flags, total_timesteps=256), train(script, **flags)
    script.train(script.Args(resume=resumed, total_timesteps=256, num_workers=2))
    assert same(saved_state(whole), saved_state(resumed))


def test_an_export_lists_the_other_entries_in_order():
    import onnx

    folder = train(ppo, **NESTED)
    assert cli.run(["export", str(folder)]) == 0
    description = json.loads(onnx.load(folder / "policy.onnx").metadata_props[0].value)
    layout = [(entry["name"], entry["start"], entry["stop"]) for entry in description["observation"]]
    assert layout == [("obs['t']", 0, 1), ("obs['m']", 1, 5)]
    assert (description["obs_size"], description["critic_only"]) == (5, ["a"])
    assert f"return {summary(folder)['eval_return']:.2f}" in python(ROOT / "examples/run_onnx.py", folder).stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"critic_only": ("n",)}, "n is no key of the observation: choose among t a m"),
        ({"critic_only": ("a", "m", "t")}, "hides every entry"),
        ({"env_id": "Pendulum-v1"}, "needs a Dict observation, and Pendulum-v1 has a Box"),
    ],
)
def test_a_mistake_is_named(script, flags, message):
    with pytest.raises(script.UserError, match=message):
        train(script, **NESTED | flags)


def test_a_saved_policy_is_not_given_other_entries():
    with pytest.raises(ppo.UserError, match="other inputs"):
        train(ppo, **NESTED | {"critic_only": ("t",)}, init_from=train(ppo, **NESTED))


def test_a_shared_trunk_is_refused():
    with pytest.raises(ppo.UserError, match="--shared-trunk"):
        train(ppo, **NESTED, shared_trunk=True)

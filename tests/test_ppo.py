import math

import gymnasium as gym
import helpers
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from helpers import ROOT, curves, python, same, saved_state, summary, train
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal

import ppo_continuous_action as ppo

OLD = torch.tensor([-0.5, -0.5, -0.5, -0.5, -1, -1, -2, -2])
CURRENT = torch.tensor([-0.5, -0.5, -0.5, -0.5, -0.5, -1.5, -1, -3])
ADVANTAGES = torch.tensor([1.0, 1, -1, -1, 1, 1, -1, -1])
LOSSES = {0: 0.26397, 0.1: 0.23897, 0.2: 0.21397, 0.5: 0.13897, math.inf: 0.10386}
seeds = st.integers(0, 10**6)


def fresh(**flags):
    return helpers.fresh(ppo, **flags)


def ended_episodes(state):
    ended = []
    state.envs.on_step = lambda _obs, _rewards, each: ended.extend(e for e in each.values() if e.ending == "whole")
    return ended


@pytest.mark.parametrize("epsilon", LOSSES)
def test_loss_of_the_worked_batch(epsilon):
    loss, ratio, clipped = ppo.compute_ppo_loss(CURRENT, OLD, ADVANTAGES, epsilon)
    assert loss.item() == pytest.approx(LOSSES[epsilon], abs=1e-5)
    assert ratio[4:].tolist() == pytest.approx([1.64872, 0.60653, 2.71828, 0.36788], abs=1e-5)
    assert clipped[6].item() == pytest.approx(min(1 + epsilon, math.e))


def test_demo_prints_the_losses():
    output = python(ROOT / "examples/ppo_loss_demo.py").stdout
    assert all(f"loss {loss}" in output for loss in LOSSES.values())
    assert "binds on samples [4, 7]" in output


@given(seeds, st.floats(0.01, 0.9))
def test_gradient_is_zero_exactly_where_the_clip_binds(seed, epsilon):
    log_ratio, advantages = torch.tensor(np.random.default_rng(seed).normal(size=(2, 32)))
    loss, ratio, _ = ppo.compute_ppo_loss(log_ratio.requires_grad_(), torch.zeros(32), advantages, epsilon)
    (gradient,) = torch.autograd.grad(loss, log_ratio)
    binds = torch.where(advantages > 0, ratio > 1 + epsilon, ratio < 1 - epsilon)
    assert torch.equal(gradient == 0, binds)
    assert torch.allclose(gradient[~binds], (-ratio * advantages / 32)[~binds])


@given(seeds, st.integers(1, 12), st.floats(0, 1), st.floats(0, 1))
def test_gae_equals_the_direct_sum(seed, steps, gamma, lam):
    rng = np.random.default_rng(seed)
    rewards, values, next_values = rng.normal(size=(3, steps, 3))
    terminated, truncated = rng.random((2, steps, 3)) < 0.2
    expected = np.zeros((steps, 3))
    for t, env in np.ndindex(steps, 3):
        for k in range(t, steps):
            following = 0 if terminated[k, env] else next_values[k, env]
            expected[t, env] += (gamma * lam) ** (k - t) * (rewards[k, env] + gamma * following - values[k, env])
            if terminated[k, env] or truncated[k, env]:
                break
    tensors = map(torch.tensor, (rewards, values, next_values, terminated, truncated))
    advantages, targets = ppo.compute_gae(*tensors, gamma, lam)
    np.testing.assert_allclose(advantages, expected, atol=1e-5)
    np.testing.assert_allclose(targets, expected + values, atol=1e-5)


def test_the_kl_is_from_the_old_policy_and_sums_over_the_actions():
    old = {"old_means": torch.zeros(1, 2), "old_stds": torch.ones(1, 2)}
    new = Normal(torch.tensor([[1.0, 0]]), torch.tensor([1.0, 2]))
    assert ppo.kl_from_old_policy(old, new).item() == pytest.approx(1 / 2 + math.log(2) + 1 / 8 - 1 / 2)


def test_value_clipping_takes_the_worse_error():
    values, old, targets = torch.tensor([1.0, -1]), torch.zeros(2), torch.ones(2)
    assert ppo.compute_value_loss(values, old, targets, None) == pytest.approx(0.5 * (0 + 4) / 2)
    assert ppo.compute_value_loss(values, old, targets, 0.2) == pytest.approx(0.5 * (0.64 + 4) / 2)


@pytest.mark.parametrize(("kl", "expected"), [(0.0066, 1), (0.0067, 2), (0.0149, 2), (0.0151, 4)])
def test_adaptive_rule(kl, expected):
    assert ppo.adapt_kl_coef(2, kl, 0.01) == expected


@pytest.mark.parametrize(("objective", "target", "expected"),
    [("adaptive-kl", 1e3, [1, 0.5, 0.25, 0.125]), ("adaptive-kl", 1e-12, [1, 2, 4, 8]), ("fixed-kl", 1e3, [1] * 4)],
)  # fmt: skip
def test_the_coefficient_adapts_once_per_update(objective, target, expected):
    folder = train(ppo, env_id="Pendulum-v1", objective=objective, kl_target=target)
    assert [value for _, value in curves(folder)["losses/kl_coef"]] == expected


def test_loss_terms_match_stable_baselines3():
    peer = sb3.PPO("MlpPolicy", gym.make("Hopper-v5"), n_steps=64, batch_size=64, n_epochs=1, ent_coef=0.01, seed=0)
    _, callback = peer._setup_learn(64)
    peer.collect_rollouts(peer.env, callback, peer.rollout_buffer, 64)
    networks = {"hidden_sizes": (64, 64), "activation": "tanh", "critic_layer_norm": False}
    state, args = fresh(env_id="Hopper-v5", ent_coef=0.01, vf_coef=1.0, adv_eps=1e-8, **networks)  # Theirs has no ½.
    policy, agent = peer.policy, state.agent
    theirs = [*policy.mlp_extractor.policy_net.parameters(), *policy.action_net.parameters(),
              *policy.mlp_extractor.value_net.parameters(), *policy.value_net.parameters(), policy.log_std]  # fmt: skip
    for our, their in zip([*agent.actor.parameters(), *agent.critic.parameters(), agent.log_std], theirs, strict=True):
        our.data.copy_(their.data.add_(0.05 * torch.randn_like(their)))
    data = next(peer.rollout_buffer.get())
    batch = {"obs": data.observations.float(), "actions": data.actions, "old_log_probs": data.old_log_prob,
             "old_values": data.old_values, "advantages": data.advantages, "targets": data.returns}  # fmt: skip
    loss, _, parts = ppo.total_loss(agent, batch, None, args)
    peer.train()
    logged = peer.logger.name_to_value
    assert logged["train/clip_fraction"] > 0.1
    assert parts["policy_loss"].item() == pytest.approx(logged["train/policy_gradient_loss"], abs=1e-5)
    assert 2 * parts["value_loss"].item() == pytest.approx(logged["train/value_loss"], rel=1e-5)
    assert loss.item() == pytest.approx(logged["train/loss"], rel=1e-5)


def test_no_objective_with_one_step_is_vanilla_policy_gradient():
    flags = {"objective": "none", "update_epochs": 1, "num_minibatches": 1, "norm_adv": False, "max_grad_norm": 0}
    state, args = fresh(env_id="Pendulum-v1", **flags)
    agent, rollout = state.agent, ppo.collect(state, args)
    log_probs = Normal(agent.mean(rollout.obs), agent.log_std.exp()).log_prob(rollout.actions).sum(-1).flatten()
    objective = (log_probs * ppo.estimate_advantages(state.agent, rollout, args)[0]).mean()
    expected = torch.autograd.grad(-objective, list(agent.actor.parameters()))
    ppo.update(state, rollout, args, ppo.gradient_step)
    assert all(torch.allclose(p.grad, g, atol=1e-5) for p, g in zip(agent.actor.parameters(), expected, strict=True))


@pytest.mark.parametrize("flags", [
    {"objective": "adaptive-kl"}, {"objective": "fixed-kl"}, {"objective": "none"}, {"shared_trunk": True},
    {"norm_adv": False}, {"clip_vloss": True}, {"max_grad_norm": 0}, {"recompute_adv": False}, {"ent_coef": 0.1},
    {"target_kl": 1e-9}, {"soap": False},
], ids=str)  # fmt: skip
def test_each_option_moves_every_weight_in_its_own_way(flags):
    results = []
    for changes in {}, flags:
        state, args = fresh(env_id="Pendulum-v1", learning_rate=0.02, update_epochs=4, **changes)
        before = [parameter.clone() for parameter in state.agent.parameters()]
        ppo.update(state, ppo.collect(state, args), args, ppo.gradient_step)
        assert not any(map(torch.equal, before, state.agent.parameters(), strict=True))
        results.append(list(state.agent.parameters()))
    assert not same(*results)


@pytest.mark.parametrize(("flags", "epochs"), [({}, 2), ({"target_kl": 0}, 4), ({"preset": "reference"}, 4)], ids=str)
def test_the_epoch_that_passes_the_target_kl_is_the_last(flags, epochs):
    state, args = fresh(env_id="Pendulum-v1", update_epochs=4, num_minibatches=1, **flags)
    ratios = iter([1.3, 1.4, 1.5, 1.6])  # r - 1 - log r is 0.038 at 1.3, and 0.064 at 1.4.
    ppo.update(state, ppo.collect(state, args), args, lambda *_: (torch.tensor([next(ratios)]), {}))
    assert len(list(ratios)) == 4 - epochs


def test_weight_decay_shrinks_the_matrices_and_nothing_else():
    results = []
    for decay in 0, 2:
        flags = {"learning_rate": 0.05, "weight_decay": decay, "update_epochs": 1, "num_minibatches": 1}
        state, args = fresh(env_id="Pendulum-v1", **flags)
        ppo.update(state, ppo.collect(state, args), args, ppo.gradient_step)
        results.append(state.agent.parameters())
    for plain, decayed in zip(*results, strict=True):
        assert torch.allclose(decayed, plain * (0.9 if plain.dim() == 2 else 1))


@pytest.mark.parametrize(("preset", "gain", "actor", "critic"), [
    ("fast", 0.5, "Linear LeakyReLU Linear", "Linear LayerNorm LeakyReLU Linear"),
    ("reference", math.sqrt(2), "Linear Tanh Linear", "Linear Tanh Linear"),
])  # fmt: skip
def test_the_networks_of_each_preset(preset, gain, actor, critic):
    agent = fresh(env_id="Pendulum-v1", preset=preset, hidden_sizes=(8,))[0].agent
    for network, layers in (agent.actor, actor), (agent.critic, critic):
        assert [type(layer).__name__ for layer in network] == layers.split()
        assert torch.linalg.svdvals(network[0].weight).tolist() == pytest.approx([gain] * 3)


def test_a_loaded_policy_clips_observations_as_its_run_did():
    policy = ppo.load_policy(train(ppo, obs_clip=1.5))
    assert policy.normalize(torch.tensor([[-1e6], [1e6]])).tolist() == [[-1.5], [1.5]]


def test_a_kl_penalty_shortens_the_step():
    def first_kl(**flags):
        return curves(train(ppo, env_id="Pendulum-v1", update_epochs=20, learning_rate=3e-3, **flags))["losses/kl"][0][
            1
        ]

    assert first_kl(objective="fixed-kl", kl_coef=100) < first_kl(objective="none") / 10


def test_a_shared_trunk_learns_from_both_losses():
    agent = fresh(env_id="Pendulum-v1", shared_trunk=True)[0].agent
    for output in agent.mean(torch.ones(1, 3)), agent.value(torch.ones(1, 3)):
        assert torch.autograd.grad(output.sum(), agent.trunk[0].weight, retain_graph=True)[0].any()
    assert len(agent.actor) == len(agent.critic) == 1


@pytest.mark.parametrize(("terminate_at", "value"), [(None, 10), (1, 1)])
def test_a_time_limit_bootstraps_and_a_termination_does_not(terminate_at, value):
    task = {"constant": True, "max_episode_steps": 5, "terminate_at": terminate_at}
    folder = train(ppo, env_kwargs=task, gamma=0.9, norm_reward=False, learning_rate=0.02, total_timesteps=3000)
    assert ppo.load_policy(folder).value(torch.zeros(1, 1)).item() == pytest.approx(value, abs=0.1)


@pytest.mark.parametrize(("size", "weight"), [(1e-3, 1 / 51), (0.05, 1 / 2), (10, 200 / 201)])
def test_small_advantages_stay_small_and_large_ones_are_standardised(size, weight):
    state, args = fresh()
    obs, actions = torch.zeros(3, 1), torch.zeros(3, 1)
    ratios = torch.tensor([0.9, 1, 1.1])
    old_log_probs = state.agent.policy(obs).log_prob(actions).sum(-1) - ratios.log()
    batch = {"obs": obs, "actions": actions, "old_log_probs": old_log_probs, "old_values": None, "targets": 0}
    batch["advantages"] = size * torch.tensor([4.0, 5, 6])
    _, _, parts = ppo.total_loss(state.agent, batch, None, args)
    assert parts["policy_loss"].item() == pytest.approx(-weight * 0.2 / 3, rel=1e-3)


def test_advantages_bootstrap_from_the_true_last_observation():
    state, args = fresh(env_kwargs={"in_place": True}, num_steps=5, norm_obs=False, norm_reward=False, gae_lambda=0)
    rollout = ppo.collect(state, args)
    assert rollout.obs[:, 0, 0].tolist() == [0, 1, 2, 0, 1] and rollout.rewards.eq(1).all()
    state.agent.value = lambda obs: obs[..., 0]
    targets = ppo.estimate_advantages(state.agent, rollout, args)[1].view(5, 2)
    assert targets[:, 0].tolist() == pytest.approx([1 + args.gamma * t for t in (1, 2, 3, 1, 2)])
    assert targets[:, 1].tolist() == pytest.approx([1 + args.gamma * t for t in (1, 1, 2, 3, 1)])  # Cut to stagger it.


@given(st.integers(1, 6), st.integers(1, 4))
def test_staggered_envs_spread_evenly_and_log_only_whole_episodes(num_envs, gap):
    limit = num_envs * gap
    state, args = fresh(env_kwargs={"max_episode_steps": limit}, num_envs=num_envs, num_steps=4 * limit, norm_obs=False)
    ended = ended_episodes(state)
    rollout = ppo.collect(state, args)
    assert sorted(rollout.obs[limit, :, 0].tolist()) == list(range(0, limit, gap))
    assert torch.equal(rollout.truncated[:-1], rollout.obs[1:, :, 0] == 0) and not rollout.terminated.any()
    assert [episode.length for episode in ended] == [limit] * (3 * num_envs + 1)


@pytest.mark.parametrize(("flags", "last_obs", "episodes"), [
    ({"stagger_envs": False}, 1, 2), ({"preset": "reference"}, 1, 2), ({"env_id": "toy_envs:Endless-v0"}, 4, 0),
    ({"env_kwargs": {"terminate_at": 1}}, 0, 10),  # It ends by itself at the very step of the cut.
])  # fmt: skip
def test_where_no_episode_is_cut(flags, last_obs, episodes):
    state, args = fresh(num_steps=5, norm_obs=False, **flags)
    ended = ended_episodes(state)
    rollout = ppo.collect(state, args)
    assert rollout.obs[-1, :, 0].tolist() == [last_obs] * 2 and len(ended) == episodes


@pytest.mark.parametrize("scale", [True, False])
def test_the_ratio_starts_at_one_though_the_env_gets_clipped_actions(scale, created):
    task = {"low": -0.1, "high": 0.1, "keep": True}
    state, args = fresh(env_kwargs=task, update_epochs=1, num_minibatches=1, scale_actions=scale, log_std_init=0)
    rollout = ppo.collect(state, args)
    assert rollout.actions.abs().max() > 1
    sent = (rollout.actions[:, 0] * (0.1 if scale else 1)).clamp(-0.1, 0.1)
    np.testing.assert_allclose(created[-2].actions, sent, atol=1e-7)
    assert abs(ppo.update(state, rollout, args, ppo.gradient_step)["old_approx_kl"]) < 1e-6


def test_uneven_minibatches_use_every_sample_and_tiny_ones_are_refused():
    state, args = fresh(num_envs=1, num_steps=65, num_minibatches=32, update_epochs=1)
    rollout, parts = ppo.collect(state, args), []

    def step(state, batch, args):
        parts.append(batch["actions"].flatten().tolist())
        return ppo.gradient_step(state, batch, args)

    ppo.update(state, rollout, args, step)
    assert len(parts) == 32 and min(map(len, parts)) == 2
    assert sorted(sum(parts, [])) == sorted(rollout.actions.flatten().tolist())
    with pytest.raises(ppo.UserError, match="--num-minibatches"):
        train(ppo, num_envs=1, num_steps=32, num_minibatches=32)


def test_a_budget_below_one_rollout_trains_and_says_the_real_total(capsys):
    folder = train(ppo, total_timesteps=5)
    assert "32 steps" in capsys.readouterr().out
    assert saved_state(folder)["optimizer"]["state"][0]["step"] == 4


def test_the_learning_rate_falls_over_the_budget():
    logged = curves(train(ppo, learning_rate=0.04, objective="fixed-kl", kl_coef=3))
    for tag, factor in ("charts/learning_rate", 1), ("charts/actor_learning_rate", 3):
        assert [value / factor for _, value in logged[tag]] == pytest.approx([0.04, 0.03, 0.02, 0.01])


@pytest.mark.parametrize("envs", [1, 4, 64])
def test_the_batch_size_survives_a_change_of_envs(envs):
    assert ppo.Args(num_envs=envs).batch_size == ppo.Args().batch_size


def test_unbounded_actions_train():
    assert summary(train(ppo, env_kwargs={"low": -math.inf, "high": math.inf}))["eval_return"] == 3


def test_inverted_pendulum_is_learned():
    folder = ppo.train(ppo.Args(env_id="InvertedPendulum-v5", total_timesteps=50_000, eval_episodes=3, cuda=False))
    assert summary(folder)["eval_return"] > 950


def test_a_frozen_network_does_not_decay():
    state, args = fresh(env_id="Pendulum-v1")
    before = state.agent.critic[0].requires_grad_(False).weight.clone()
    ppo.update(state, ppo.collect(state, args), args, ppo.gradient_step)
    assert torch.equal(state.agent.critic[0].weight, before)


@pytest.mark.parametrize(("flags", "cuts"), [
    ({"env_id": "toy_envs:Endless-v0", "env_kwargs": {"terminate_at": 8}}, [0, 2, 4, 6]),
    ({"env_id": "Swimmer-v5", "wrappers": ("toy_envs:repeat_four_times",)}, [0, 62, 125, 187]),
])  # fmt: skip
def test_a_length_that_no_time_limit_gives_is_measured(flags, cuts):
    assert ppo.first_cuts(ppo.Args(num_envs=4, **flags)) == cuts


@pytest.mark.parametrize(("flags", "first_update"), [({}, 224), ({"wait_for_reward": False}, 32)])
def test_updates_wait_for_the_first_reward(flags, first_update):
    folder = train(ppo, env_id="hard_envs:Finale-v0", env_kwargs={"length": 100}, total_timesteps=256, **flags)
    assert curves(folder)["losses/kl"][0][0] == first_update


def test_correlated_noise_is_standard_normal_with_a_memory_in_every_other_env():
    torch.manual_seed(0)
    before = torch.randn(2, 100_000)
    for correlated, expected in (True, [0.9, 0]), (False, [0, 0]):
        after = ppo.next_noise(before, correlated)
        assert after.std(dim=1).tolist() == pytest.approx([1, 1], abs=0.01)
        assert (before * after).mean(dim=1).tolist() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("episode_length", "steps"), [(1000, 500), (166, 1000)])
def test_noise_is_correlated_only_for_the_first_steps_and_three_episodes(episode_length, steps):
    task = {"max_episode_steps": episode_length}
    state, args = fresh(env_kwargs=task, num_envs=1, num_steps=500, correlated_steps=steps)
    for expected in 0.9, 0:
        actions = ppo.collect(state, args).actions.flatten()
        assert np.corrcoef(actions[1:], actions[:-1])[0, 1] == pytest.approx(expected, abs=0.12)


@given(seeds)
def test_soap_turns_a_steady_gradient_into_its_orthogonal_factor(seed):
    """Adam steps by sign(G). For G = U S Vᵀ, SOAP's bases are U and V, and so it steps by U Vᵀ."""
    torch.manual_seed(seed)
    u, v = torch.linalg.qr(torch.randn(2, 3, 3)).Q
    weight = torch.zeros(3, 3, requires_grad=True)
    soap = ppo.Soap(torch.optim.Adam([weight], lr=1, betas=(0.0, 0.0), eps=1e-3), enabled=True)
    for _ in range(2):
        before, weight.grad = weight.detach().clone(), u @ torch.tensor([9.0, 3, 1]).diag() @ v.T
        soap.step()
        soap.renew_bases()
    assert torch.allclose(before - weight, u @ v.T, atol=0.01)


def test_new_bases_keep_adams_momentum_and_its_total_variance():
    state, args = fresh(env_id="Pendulum-v1")
    ppo.update(state, ppo.collect(state, args), args, ppo.gradient_step)
    averages, (left, right) = state.optimizer.state[state.soap.weights[1]], state.soap.bases[1]
    momentum, variance, old_left = left @ averages["exp_avg"] @ right.T, averages["exp_avg_sq"].sum(), left.clone()
    for moment in state.soap.moments[1]:
        moment.copy_(torch.randn(16, 40).cov())
    state.soap.renew_bases()
    assert torch.allclose(left @ averages["exp_avg"] @ right.T, momentum, atol=1e-6) and not same(left, old_left)
    assert averages["exp_avg_sq"].sum().item() == pytest.approx(variance.item(), rel=1e-4)


def test_soap_leaves_large_matrices_to_adam():
    shapes = [tuple(weight.shape) for weight in fresh(hidden_sizes=(513, 4))[0].soap.weights]
    assert shapes == [(1, 4), (1, 4)] and not fresh(soap=False)[0].soap.weights


def test_mountain_car_is_learned():
    folder = ppo.train(ppo.Args(env_id="MountainCarContinuous-v0", total_timesteps=100_000))
    assert summary(folder)["eval_return"] > 90


def test_dropout_is_on_only_in_the_gradient_steps():
    state, args = fresh(env_id="Pendulum-v1")
    modes = set()
    state.agent.actor.register_forward_hook(lambda module, *_: modes.add((module.training, torch.is_grad_enabled())))
    ppo.update(state, ppo.collect(state, args), args, ppo.gradient_step)
    assert modes == {(True, True), (False, False)}

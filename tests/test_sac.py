import math
from types import SimpleNamespace

import gymnasium as gym
import helpers
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from helpers import curves, same, saved_state, summary, train
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import sac_continuous_action as sac

SPACES = sac.Spaces(1, (1,), [-1.0], [1.0], 0)
seeds = st.integers(0, 10**6)


def fresh(steps=20, **flags):
    state, args = helpers.fresh(sac, **flags)
    for _ in range(steps):
        sac.collect(state, args)
        sac.update_scales(state, args)
    return state, args


def add_numbered(buffer, first, count):
    for column in torch.arange(first, first + count, dtype=torch.float32).split(buffer.args.num_envs):
        never = torch.zeros(len(column), dtype=bool)
        buffer.add(column[:, None], column[:, None], column[:, None], column, never, never)


def read(buffer, slots):
    return buffer.read(slots, np.ones(len(slots)), "cpu")


def observed(obs):
    return sac.Batch(obs, None, None, None, None, None, torch.ones(len(obs)))


def stored(folder):
    return saved_state(folder)["buffer"]["rows"]


def weights(module):
    return [parameter.clone() for parameter in module.parameters()]


@given(seeds)
def test_log_probability_matches_torchs_transformed_distribution(seed):
    mean, log_std, noise = torch.tensor(np.random.default_rng(seed).normal(0, 0.7, (3, 8, 4)))
    actions, log_pi = sac.squashed_gaussian(mean, log_std, noise)
    expected = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform()).log_prob(actions).sum(1)
    assert torch.allclose(log_pi, expected, atol=1e-4)


def test_log_probability_is_exact_when_saturated():
    mean = torch.tensor([[50.0], [-1000.0]], requires_grad=True)
    actions, log_pi = sac.squashed_gaussian(mean, torch.zeros(2, 1), torch.zeros(2, 1))
    assert actions.flatten().tolist() == [1, -1]
    assert log_pi.tolist() == pytest.approx([2 * u - math.log(4) - 0.918939 for u in (50, 1000)])
    assert torch.autograd.grad(log_pi.sum(), mean)[0].flatten().tolist() == [2, -2]


class Policy:
    def sample(self, obs):
        return obs, torch.tensor([-1.0, 2.0])


def by_hand(critics, targets, atoms, alpha, rewards, discount, **flags):
    """Two samples, of which the second terminates and has half the weight. log π is -1 and 2."""
    batch = sac.Batch(None, None, None, torch.tensor(rewards), torch.tensor([0, 1]), discount, torch.tensor([1, 0.5]))
    state = SimpleNamespace(agent=Policy(), critics=lambda *_: critics, targets=lambda *_: targets)
    rest = torch.tensor(alpha), torch.tensor(atoms), sac.Args(**flags)
    return sac.critic_loss(state, batch, *rest), sac.actor_loss(state, batch._replace(weights=torch.ones(2)), *rest)


@pytest.mark.parametrize(("pessimism", "y", "q"), [(1, 10.45, (1, 4)), (0, 11.35, (2, 4.5)), (0.5, 10.9, (1.5, 4.25))])
def test_squared_losses_worked_by_hand(pessimism, y, q):
    """The first sample's y is 1 + 0.9 (Q′ + 0.5), with Q′ from 10 to 11. The second's is 2."""
    critics, targets = torch.tensor([[[1.0, 5], [3, 4]], [[10, 20], [12, 8]]])[..., None]
    (loss, errors, parts), actor = by_hand(critics, targets, [0.0], 0.5, [1.0, 2], 0.9, pessimism=pessimism)
    assert parts["qf1_loss"] == pytest.approx(((y - 1) ** 2 + 0.5 * 3**2) / 2)
    assert loss == pytest.approx(((y - 1) ** 2 + 0.5 * 3**2 + (y - 3) ** 2 + 0.5 * 2**2) / 2)
    assert errors.tolist() == pytest.approx([y - 2, 2.5])
    assert actor == pytest.approx((((-0.5 - q[0]) + (1 - q[1])) / 2, 0.5))


def test_the_categorical_loss_worked_by_hand():
    """The atoms are -2, 0 and 2. The targets put the first sample's next return at 0 and at 2, which move to 1 and 2.

    So its target is (0, ¼, ¾). The second ends with a reward of -1, which is (½, ½, 0).
    """
    critics = torch.tensor([0.25, 0.25, 0.5]).log().expand(2, 2, 3)  # Q is 0.5.
    targets = torch.tensor([[[0.0, 1, 0]], [[0, 0, 1]]]).log().expand(2, 2, 3)
    (loss, errors, _), (actor_loss, _) = by_hand(critics, targets, [-2.0, 0, 2], 1.0, [0.5, -1], 0.5)
    assert loss == pytest.approx(math.log(4) / 4 + 3 * math.log(2) / 4 + 0.5 * math.log(4))
    assert errors.tolist() == pytest.approx([1, 1.5]) and actor_loss == pytest.approx(0)


@given(seeds, st.integers(2, 101))
def test_projecting_keeps_the_chances_and_the_mean_of_what_the_atoms_reach(seed, count):
    torch.manual_seed(seed)
    chances, returns, atoms = torch.randn(5, count).softmax(-1), 3 * torch.randn(5, count), torch.linspace(-4, 4, count)
    projected = sac.project(chances, returns, atoms)
    assert projected.min() >= 0 and torch.allclose(projected.sum(-1), torch.ones(5))
    assert torch.allclose(projected @ atoms, (chances * returns.clamp(-4, 4)).sum(-1), atol=1e-4)


@pytest.mark.parametrize(("terminate_at", "largest"), [(None, 2), (2, 1.5)])
def test_the_atoms_reach_past_a_time_limit_in_scaled_rewards(terminate_at, largest):
    assert sac.return_atoms(*fresh(steps=0, atoms=3, gamma=0.5)).tolist() == [-1, 0, 1]
    state, args = fresh(10, env_kwargs={"terminate_at": terminate_at}, gamma=0.5, atoms=3, learning_starts=8)
    reach = state.scale_rewards(torch.tensor([1.5 * largest])).item()
    assert sac.return_atoms(state, args).tolist() == pytest.approx([-reach, 0, reach])


@pytest.mark.parametrize(
    ("rewards", "is_cut", "largest"),
    [([0, 1, 1], True, 10), ([0, 1, 1], False, 1.9), ([0, 0, 5], True, 5), ([0, -1, -1], True, 1.9)],
)
def test_a_steady_gain_that_a_time_limit_cuts_off_counts_as_endless(rewards, is_cut, largest):
    reach, no = sac.ReturnRange(sac.Args(num_envs=1, gamma=0.9)), torch.tensor([False])
    for step, reward in enumerate(torch.tensor(rewards, dtype=torch.float64)[:, None]):
        reach.update(reward, no, torch.tensor([is_cut and step == 2]))
    assert reach.largest.item() == pytest.approx(largest)


def test_the_atoms_make_room_for_a_large_entropy_bonus():
    flags = {"autotune": False, "alpha": 2, "gamma": 0.5, "n_step": 2, "atoms": 3, "norm_reward": False}
    assert sac.return_atoms(*fresh(env_kwargs={"shape": [3]}, **flags)).tolist() == [-12, 0, 12]


def test_noise_is_held_for_n_steps_with_the_chance_1_over_n_squared():
    torch.manual_seed(0)
    first, left = sac.held_noise(torch.zeros(100_000, 2), torch.zeros(100_000, dtype=torch.long), longest=3)
    assert (left.bincount() / 100_000).tolist() == pytest.approx([36 / 49, 9 / 49, 4 / 49], abs=0.005)
    second, _ = sac.held_noise(first, left, longest=3)
    assert torch.equal((first == second).all(dim=1), left > 0) and second.std().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("is_fast", [True, False])
def test_a_run_resumes_exactly_with_or_without_bfloat16_and_on_the_other_kind_of_machine(is_fast, monkeypatch):
    monkeypatch.setattr(sac, "has_fast_bfloat16", lambda _: is_fast)
    flags = {"env_id": "Pendulum-v1", "anneal_lr": False}
    whole, resumed = train(sac, total_timesteps=256, **flags), train(sac, **flags)
    sac.train(sac.Args(resume=resumed, total_timesteps=256))
    assert same(saved_state(whole), saved_state(resumed))
    for flags, is_rounded in ({}, is_fast), ({"bfloat16": False}, False), ({"atoms": 1}, False):
        outputs = fresh(steps=0, **flags)[0].critics(*torch.randn(2, 8, 1))
        assert torch.equal(outputs, outputs.bfloat16().float()) == is_rounded
    monkeypatch.setattr(sac, "has_fast_bfloat16", lambda _: not is_fast)
    assert summary(sac.train(sac.Args(resume=resumed, total_timesteps=300)))["global_step"] == 300


def test_losses_match_stable_baselines3(monkeypatch):
    peer = sb3.SAC(
        "MlpPolicy", gym.make("Hopper-v5"), learning_starts=1000, learning_rate=0, ent_coef="auto_0.3", seed=0
    )
    peer.learn(100)
    state, args = fresh(steps=0, env_id="Hopper-v5", hidden_sizes=(256, 256), preset="reference")
    agent, critics, targets = state.agent, state.critics, state.targets
    theirs = [*peer.critic.parameters(), *peer.critic_target.parameters()]
    for our, their in zip([*critics.parameters(), *targets.parameters()], theirs, strict=True):
        our.data.copy_(their.data.add_(0.02 * torch.randn_like(their)))
    # They clamp log_std where we squash it, so share the Gaussian's parameters, and the noise.
    agent.gaussian = lambda obs: peer.actor.get_action_dist_params(obs)[:2]
    noise, data = 0.5 * torch.randn(256, 3), peer.replay_buffer.sample(256)
    monkeypatch.setattr(torch, "randn_like", lambda _: noise)
    monkeypatch.setattr(Normal, "rsample", lambda self: self.loc + self.scale * noise)
    monkeypatch.setattr(peer.replay_buffer, "sample", lambda *args, **kwargs: data)
    batch = sac.Batch(data.observations.float(), data.actions, data.next_observations.float(),
                      data.rewards[:, 0], data.dones[:, 0], 0.99, torch.ones(256))  # fmt: skip
    alpha = torch.tensor(0.3)
    q_loss = sac.critic_loss(state, batch, alpha, torch.zeros(1), args)[2]["qf_loss"]
    actor_loss, log_pi = sac.actor_loss(state, batch, alpha, torch.zeros(1), args)
    peer.train(gradient_steps=1, batch_size=256)
    logged = peer.logger.name_to_value
    assert batch.terminated.any()
    assert q_loss.item() == pytest.approx(logged["train/critic_loss"], rel=1e-3)
    assert actor_loss.item() == pytest.approx(logged["train/actor_loss"], rel=1e-3)
    assert sac.alpha_loss(alpha.log(), log_pi, -3).item() == pytest.approx(logged["train/ent_coef_loss"], rel=1e-3)


@pytest.mark.parametrize(("flags", "direction"), [
    ({"target_entropy": 0.69}, 1), ({"target_entropy": -10}, -1), ({"autotune": False, "target_entropy": -10}, 0),
])  # fmt: skip
def test_alpha_moves_towards_the_target_entropy(flags, direction):
    state, args = fresh(**flags)
    before = state.log_alpha.item()
    state.target_entropy.fill_(args.target_entropy)
    sac.update_actor(state, observed(torch.zeros(64, 1)), args)
    assert np.sign(state.log_alpha.item() - before) == direction


def test_the_actors_step_leaves_the_critics_alone():
    state, args = fresh()
    critics, actor = weights(state.critics), weights(state.agent)
    sac.update_actor(state, observed(torch.randn(8, 1)), args)
    assert same(critics, weights(state.critics))
    assert not any(map(torch.equal, actor, weights(state.agent), strict=True))
    assert all(parameter.grad is None and parameter.requires_grad for parameter in state.critics.parameters())


def test_targets_move_by_tau_on_their_turn():
    state, args = fresh(tau=0.25, target_network_frequency=2)
    before = weights(state.targets)
    sac.update(state, args, 0, sac.gradient_step)
    assert same(before, weights(state.targets))
    sac.update(state, args, 0, sac.gradient_step)
    for old, critic, new in zip(before, weights(state.critics), weights(state.targets), strict=True):
        assert torch.allclose(new, 0.75 * old + 0.25 * critic, atol=1e-7) and not torch.equal(old, new)


def test_gradients_are_clipped_for_the_critics_too():
    state, args = fresh(max_grad_norm=1e-3, policy_frequency=1)
    sac.update(state, args, 0, sac.gradient_step)
    for module in state.critics, state.agent:
        assert torch.nn.utils.get_total_norm([p.grad for p in module.parameters()]) == pytest.approx(1e-3, rel=1e-2)


@pytest.mark.parametrize("log_std", [-3, 0.5])
def test_log_std_starts_where_the_flag_says(log_std):
    agent = fresh(steps=0, log_std_init=log_std, hidden_sizes=(256, 256))[0].agent
    assert agent.gaussian(torch.zeros(1, 1))[1].item() == pytest.approx(log_std, abs=0.4)


@given(seeds, st.integers(3, 300), st.floats(0, 1), st.floats(0, 1))
def test_prioritized_frequencies_and_weights(seed, capacity, exponent, progress):
    rng, buffer, expected = (
        np.random.default_rng(seed),
        sac.PrioritizedBuffer(capacity, SPACES, sac.Args(priority_exponent=exponent, num_envs=3)),
        {},
    )
    torch.manual_seed(seed)
    highest = 1.0
    for first in range(0, rng.integers(3, 3 * capacity), 3):  # Often wraps around.
        add_numbered(buffer, first, 3)
        expected |= {(first + k) % capacity: highest for k in range(3)}
        slots = rng.choice(list(expected), 4)[[0, 1, 0, 2, 3, 0]]  # Repeats, with different errors.
        errors = rng.exponential(size=6)
        buffer.record_errors(slots, torch.tensor(errors))
        expected |= dict(zip(slots, (errors + 1e-6) ** exponent, strict=True))
        highest = max(highest, *(errors + 1e-6) ** exponent)
    chances = np.array([expected.get(slot, 0) for slot in range(capacity)]) / sum(expected.values())
    slots, importance = buffer.sample(20_000, progress)
    assert (abs(np.bincount(slots, minlength=capacity) - 20_000 * chances) <= 6 * np.sqrt(20_000 * chances)).all()
    raw = (len(expected) * chances[slots]) ** -(0.4 + 0.6 * progress)
    np.testing.assert_allclose(importance, raw / raw.max(), rtol=1e-4)


@pytest.mark.parametrize("kind", [sac.ReplayBuffer, sac.PrioritizedBuffer])
def test_a_buffer_samples_just_what_it_holds(kind):
    def held():
        return set(read(buffer, buffer.sample(1000, 0)[0]).rewards.tolist())

    buffer = kind(10, SPACES, sac.Args(num_envs=2, n_step=1))
    add_numbered(buffer, 0, 4)
    assert held() == set(range(4))
    add_numbered(buffer, 4, 8)
    assert held() == set(range(2, 12))
    buffer.keep_newest(3)
    add_numbered(buffer, 12, 2)
    assert held() == set(range(9, 14))


@given(seeds, st.integers(1, 4), st.integers(4, 30), st.integers(1, 6))
def test_n_step_transitions_match_a_walk_along_each_envs_own_history(seed, envs, capacity, n_step):
    rng, args = np.random.default_rng(seed), sac.Args(num_envs=envs, n_step=n_step, gamma=0.5)
    buffer, steps = sac.ReplayBuffer(capacity, SPACES, args), rng.integers(1, 25)  # Often wraps around.
    names, rewards = torch.arange(steps * envs).view(steps, envs, 1).float(), torch.tensor(rng.random((steps, envs)))
    terminated, truncated = torch.tensor(rng.random((2, steps, envs)) < 0.15)
    for t in range(steps):
        buffer.add(names[t], -names[t], names[t] + 0.5, rewards[t], terminated[t], terminated[t] | truncated[t])
    restored = sac.ReplayBuffer(capacity, SPACES, args)
    restored.load_state_dict(buffer.state_dict())
    batch = read(restored, buffer.slots(np.arange(buffer.size)))
    for obs, action, next_obs, total, final, discount, _ in zip(*batch, strict=True):
        first, env = divmod(int(obs), envs)
        ends = [t for t in range(first, steps) if terminated[t, env] or truncated[t, env]]
        last = min(first + n_step - 1, steps - 1, *ends)
        assert (action, next_obs, final) == (-obs, names[last, env] + 0.5, terminated[last, env])
        assert total == pytest.approx(sum(0.5 ** (t - first) * rewards[t, env] for t in range(first, last + 1)))
        assert discount == 0.5 ** (last - first + 1)


def test_collected_n_step_transitions_stop_at_a_time_limit():
    state, args = fresh(steps=3, num_envs=1, n_step=2, gamma=0.5, learning_starts=0)
    sac.collect(state, args)  # The first step of the second episode.
    batch = read(state.buffer, np.arange(4))
    assert batch.next_obs.flatten().tolist() == [2, 3, 3, 1] and batch.rewards.tolist() == [1.5, 1.5, 1, 1]
    assert batch.discounts.tolist() == [0.25, 0.25, 0.5, 0.5] and not batch.terminated.any()


def test_emphasis_scales_what_the_critics_see():
    plain, emphatic = (fresh(steps=0, action_emphasis=emphasis)[0].critics for emphasis in (1, 4))
    obs, actions = torch.randn(2, 8, 1)
    assert same(emphatic(obs, actions), plain(obs / 4, actions * 4))


def test_the_buffer_is_cleared_on_crossing_its_cadence():
    assert (
        saved_state(train(sac, num_envs=3, clear_buffer_every=100, total_timesteps=129))["buffer"]["counts"][1]
        == 16 + 27
    )


def test_stored_transitions_never_cross_a_reset():
    rows = stored(train(sac, env_kwargs={"in_place": True}))
    obs, _, next_obs, rewards, terminated = rows.T
    assert rows.dtype == torch.float32 and obs[:8].tolist() == [0, 0, 1, 1, 2, 2, 0, 0]
    assert torch.equal(next_obs, obs + 1) and rewards.eq(1).all() and not terminated.any()


@pytest.mark.parametrize(("terminate_at", "value"), [(None, 10), (1, 1)])
def test_a_time_limit_bootstraps_and_a_termination_does_not(terminate_at, value):
    task = {"constant": True, "max_episode_steps": 5, "terminate_at": terminate_at}
    flags = {"gamma": 0.9, "norm_reward": False, "autotune": False, "alpha": 0, "tau": 0.5, "q_lr": 0.01}
    folder = train(sac, env_kwargs=task, total_timesteps=1600, **flags)
    assert curves(folder)["losses/qf1_values"][-1][1] == pytest.approx(value, abs=0.1)


def test_warm_up_and_policy_actions_are_stored_in_the_same_units(created):
    task = {"low": [0, -5], "high": [10, 1], "keep": True}
    actions = stored(train(sac, num_envs=1, env_kwargs=task))[:, 1:3]
    np.testing.assert_allclose(created[-3].actions, actions.numpy() * [5, 3] + [5, -2], atol=1e-5)
    assert actions[:32].min() < -0.8 and actions[:32].max() > 0.8


def test_alpha_does_not_depend_on_the_actions_units():
    tasks = [{"low": -bound, "high": bound} for bound in (0.1, 1, 100)]
    alphas = [saved_state(train(sac, env_id="toy_envs:Aim-v0", env_kwargs=task))["log_alpha"].item() for task in tasks]
    assert (
        alphas == pytest.approx([alphas[1]] * 3, abs=1e-4) and abs(alphas[1] - math.log(sac.Args().alpha_init)) > 1e-3
    )


@pytest.mark.parametrize("envs", [1, 2, 4])
@pytest.mark.parametrize(
    ("ratio", "catch_up", "critic", "actor"), [(0.1, False, 10, 5), (1, False, 100, 50), (1.5, True, 150, 150)]
)
def test_counts_are_in_transitions_and_the_delay_in_updates(envs, ratio, catch_up, critic, actor):
    state = saved_state(train(sac, num_envs=envs, updates_per_step=ratio, actor_catch_up=catch_up, total_timesteps=132))
    assert state["critic_optimizer"]["state"][0]["step"] == critic
    assert state["actor_optimizer"]["state"][0]["step"] == actor
    assert state["buffer"]["counts"][1] == 132


def test_capacity_never_exceeds_the_budget_and_must_fit_in_memory(capsys, tmp_path):
    with pytest.raises(sac.UserError, match=r"20000\.0 GB.*--buffer-size"):
        train(sac, buffer_size=10**12, total_timesteps=10**12)
    assert not list(tmp_path.iterdir())
    train(sac, buffer_size=10**12)
    assert "a buffer of 128 " in capsys.readouterr().out


@pytest.mark.parametrize("bound", [math.inf, float(np.finfo(np.float32).max)])
def test_unbounded_actions_are_refused(bound):
    with pytest.raises(sac.UserError, match="finite action bounds"):
        train(sac, env_kwargs={"high": bound})


def test_a_budget_inside_the_warm_up_warns(capsys):
    train(sac, learning_starts=1000)
    assert "--learning-starts" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags, warns",
    [({"alpha": 0.2}, True), ({"alpha": 0.2, "autotune": False}, False), ({"preset": "reference"}, False)],
)
def test_an_alpha_that_would_be_ignored_warns(capsys, flags, warns):
    train(sac, **flags)
    assert ("--no-autotune" in capsys.readouterr().err) == warns


def test_pendulum_is_learned():
    flags = {"total_timesteps": 9000, "learning_starts": 1000, "batch_size": 128, "cuda": False}
    assert summary(sac.train(sac.Args(env_id="Pendulum-v1", **flags)))["eval_return"] > -300


def test_a_fixed_alpha_is_in_the_tasks_own_rewards():
    state, args = fresh(env_id="Pendulum-v1", autotune=False, alpha=0.2)
    one_reward = state.scale_rewards(torch.ones(1)).item()
    assert one_reward < 0.1 and sac.temperature(state, args).item() == pytest.approx(0.2 * one_reward)
    sac.update(state, args, 0, sac.gradient_step)
    assert sac.loss_curves(state, args)["losses/alpha"].item() == pytest.approx(0.2)


@pytest.mark.parametrize("hold", [1, 5, 20])
def test_each_env_holds_one_dimension_of_its_warm_up_actions_and_every_other_pushes_fully(hold):
    torch.manual_seed(0)
    last, starts = torch.full((100_000, 2), 7.0), torch.arange(100_000) < 50_000
    actions = sac.warm_up_actions(last, starts, hold)
    assert actions[:50_000:4].std().item() == pytest.approx(1 / math.sqrt(3), abs=0.01)
    assert actions[3::4, 1].abs().eq(1).all() == (hold > 1) and actions[3::4, 0].abs().mean() < 0.51
    assert actions[50_000::4].ne(7).float().mean(dim=0).tolist() == pytest.approx([1 / hold, 1], rel=0.15)


@pytest.mark.parametrize(("recency", "newest_quarter"), [(0, 0.25), (1, 0.5), (3, 0.5**0.5)])
def test_recency_sets_the_share_of_the_newest_transitions(recency, newest_quarter):
    torch.manual_seed(0)
    buffer = sac.ReplayBuffer(100, SPACES, sac.Args(recency=recency, num_envs=2))
    add_numbered(buffer, 0, 70)
    add_numbered(buffer, 70, 70)  # Holds 40 to 139.
    drawn = buffer.columns[3][buffer.sample(100_000, 0)[0], 0]
    assert (drawn >= 115).mean() == pytest.approx(newest_quarter, abs=0.01) and set(drawn) == set(range(40, 140))


@pytest.mark.parametrize(("hold", "sums"), [(20, [1, 1, 1, 1, 1.5, 1]), (1, [1.5, 1.5, 1, 1.5, 1.5, 1])])
def test_a_held_action_is_credited_with_its_own_reward_alone(hold, sums):
    """Two episodes of three steps that each pay 1. The first four steps are the warm-up."""
    state, args = fresh(steps=6, num_envs=1, learning_starts=4, warm_up_hold=hold, gamma=0.5, n_step=2)
    batch = read(state.buffer, np.arange(6))
    assert batch.rewards.tolist() == sums and not batch.terminated.any()


def test_a_held_action_ends_with_its_episode():
    actions = fresh(steps=6, num_envs=1, warm_up_hold=4096)[0].buffer.columns[1][:6, 0]
    assert [len(set(part)) for part in (actions[:3], actions[3:], actions)] == [1, 1, 2]


@pytest.mark.parametrize(("flags", "expected"), [
    ({}, -2.5), ({"entropy_drop": 0}, -1), ({"anneal_lr": False}, -1), ({"target_entropy": 0.3}, 0.3),
])  # fmt: skip
def test_the_target_entropy_falls_over_the_budget(flags, expected):
    state, args = fresh(env_kwargs={"shape": [2]}, **flags)
    sac.update(state, args, 0.75, sac.gradient_step)
    assert state.target_entropy.item() == pytest.approx(expected)


@pytest.mark.parametrize(("preset", "layers"), [("fast", "LayerNorm ReLU"), ("reference", "ReLU")])
def test_only_the_default_critics_normalise_their_layers(preset, layers):
    state, _ = fresh(steps=0, preset=preset, hidden_sizes=(8,))
    for network, expected in (state.critics.q1, layers), (state.critics.q2, layers), (state.agent.actor, "ReLU"):
        assert [type(layer).__name__ for layer in network[1:-1]] == expected.split()


def test_batch_norm_needs_no_thought(monkeypatch):
    mlp = sac.mlp
    monkeypatch.setattr(
        sac, "mlp", lambda *sizes, **_: torch.nn.Sequential(torch.nn.BatchNorm1d(sizes[0]), mlp(*sizes))
    )
    state, args = fresh(steps=40, env_id="Pendulum-v1", num_envs=1)  # A batch of one cannot be in training mode.
    for _ in range(4):
        sac.update(state, args, 0, sac.gradient_step)
        sac.collect(state, args)
    critic, target, actor = state.critics.q1[0], state.targets.q1[0], state.agent.actor[0]
    assert (critic.num_batches_tracked, actor.num_batches_tracked) == (4, 2) and not target.training
    assert torch.equal(target.running_mean, critic.running_mean) and critic.running_mean.any()

import itertools
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import python
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gae_gridworld as gw
import ppo_continuous_action as ppo

seeds, fractions = st.integers(0, 10**6), st.floats(0, 1)
GRID = gw.Grid(gw.World())


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gae_gridworld.py", *arguments])
        gw.main()
        return capsys.readouterr().out

    return run


def table(output, title):
    rows = output.split(f"\n{title}\n")[1].split("\n\n")[0].splitlines()[1:]
    return [re.split(r" {2,}", row.strip()) for row in rows]


def column(output, title, index):
    return [float(row[index]) for row in table(output, title)]


def random_case(seed):
    rng = np.random.default_rng(seed)
    return next(GRID.walks(GRID.policy, rng)), [*rng.normal(size=15).tolist(), 0.0]


def test_the_default_episode(run):
    output, title = run("episode"), "First-visit Monte Carlo"
    assert column(output, title, 1) == [9, 10, 6, 7, 11, 14] and column(output, title, 3) == [-6, -5, -4, -3, -2, 0]
    assert column(output, title, 5) == [-0.6, -0.5, -0.4, -0.3, -0.2, 0]
    assert table(output, "TD(0)")[0][2] == "-1 + V(10)" and table(output, "3-step TD")[0][2] == "-3 + V(7)"
    assert column(output, "TD(0)", 5) == [-0.1, -0.1, -0.1, -0.1, -0.11, -0.19, 0]


def test_the_default_trajectory(run):
    output, deltas = run("trajectory"), [-0.6, -0.7, -0.8, 1]
    for lam, advantages in ("0.9", [-1.1604, -0.6919, 0.01, 1]), ("0", deltas), ("1", [-1.149, -0.61, 0.1, 1]):
        assert column(output, f"λ = {lam}", 3) == deltas and column(output, f"λ = {lam}", 4) == advantages
        assert column(output, f"λ = {lam}", 5) == pytest.approx(np.add(advantages, [5, 6, 7, 8]))
    assert column(run("trajectory", "--bootstrap-value", "10"), "λ = 0", 4)[-1] == 9 + 0.9 * 10 - 8


def test_lists_as_people_paste_them(run):
    assert run("trajectory", "--rewards", "[−1,", "−1,", "−1,", "9]", "--values", "5,6,7,8") == run("trajectory")
    assert run("trajectory", "--rewards", "-1,-1,-1,9", "--gamma", "9e-1") == run("trajectory")
    assert run("episode", "--path", "9 → 10 -> 6 7 11 10 14 15") == run("episode")


def test_true_values_worked_by_hand():
    # On 2x2: V0 = -1 + (V0 + V1) / 2 and V1 = -3/4 + V0 / 4 + V1 / 2.
    grid = gw.Grid(gw.World(size=2))
    v, q, advantages = grid.true_values(grid.policy)
    assert v == pytest.approx([-7, -5, -5, 0]) and q[1] == pytest.approx([-6, -6, 0, -8])
    assert advantages[1] == pytest.approx([-1, -1, 5, -3])
    assert GRID.optimal_values()[[0, 5, 14]] == pytest.approx([-5, -3, 0])
    assert gw.Grid(gw.World(slip=0.2)).transitions[5, 1, [6, 1, 9]] == pytest.approx([0.8, 0.1, 0.1])


@given(seeds, fractions)
def test_one_step_is_td0_and_past_the_end_is_monte_carlo(seed, gamma):
    walk, v = random_case(seed)
    assert gw.learn(partial(gw.n_step, n=1), walk, v[:], gamma, 0.1) == gw.learn(gw.td0, walk, v[:], gamma, 0.1)
    targets = dict(gw.n_step(walk, v, gamma, n=len(walk.states) + 3))
    assert all(targets[t] == pytest.approx(target) for t, target in gw.monte_carlo(walk, v, gamma))


@given(seeds, fractions)
def test_lambda_one_is_return_minus_value(seed, gamma):
    walk, v = random_case(seed)
    values = np.array(v)[walk.states[:-1]]
    returns = [sum(gamma**k * r for k, r in enumerate(walk.rewards[t:])) for t in range(len(values))]
    assert gw.compute_gae(walk.rewards, values, 0, gamma, 1)[1] == pytest.approx(returns - values)


@given(seeds, fractions, fractions, st.booleans())
def test_gae_equals_the_ppo_scripts(seed, gamma, lam, terminates):
    rewards, values = torch.tensor(np.random.default_rng(seed).normal(size=(2, 8)))
    last = torch.arange(7) == 6
    theirs = ppo.compute_gae(
        rewards[:7], values[:7], values[1:], last & terminates, last & (not terminates), gamma, lam
    )
    ours = gw.compute_gae(rewards[:7].tolist(), values[:7].tolist(), 0 if terminates else values[7].item(), gamma, lam)
    np.testing.assert_allclose(ours[1:], torch.stack(theirs), atol=1e-5)


@pytest.mark.parametrize(
    "estimator", [gw.monte_carlo, gw.td0, partial(gw.n_step, n=3), partial(gw.lambda_return, gae_lambda=0.8)]
)
def test_estimators_converge_to_the_solved_values(estimator):
    grid, v = gw.Grid(gw.World(size=3, slip=0.2, policy="epsilon-greedy", gamma=0.9, goal_reward=2)), [0.0] * 9
    for index, walk in enumerate(itertools.islice(grid.walks(grid.policy, np.random.default_rng(0)), 10_000)):
        gw.learn(estimator, walk, v, 0.9, alpha=20 / (100 + index))
    assert v == pytest.approx(grid.true_values(grid.policy)[0], abs=0.2)


def test_exact_moments_of_gae_match_sampling():
    grid, rng = gw.Grid(gw.World(size=2, slip=0.3, gamma=0.9)), np.random.default_rng(0)
    critic, samples = np.array([1.0, -8, 2, 0]), {}
    for walk in itertools.islice(grid.walks(grid.policy, rng), 30_000):
        advantage = gw.compute_gae(walk.rewards, critic[walk.states[:-1]], 0, 0.9, 0.7)[1][0]
        samples.setdefault((walk.states[0], walk.actions[0]), []).append(advantage)
    mean, variance = gw.gae_moments(grid, critic, 0.7)
    assert len(samples) == 12
    for pair, values in samples.items():
        assert np.mean(values) == pytest.approx(mean[pair], abs=0.2)
        assert np.var(values) == pytest.approx(variance[pair], rel=0.1)


def test_bias_leaves_out_what_shifts_all_actions_alike():
    truth = GRID.true_values(GRID.policy)[0]
    critic = truth + np.append(np.random.default_rng(0).normal(0, 10, 15), 0)
    bias, variance = zip(*(gw.gae_errors(GRID, critic, lam) for lam in (0, 0.5, 0.9, 1)), strict=True)
    assert bias[3] == pytest.approx(0, abs=1e-12) and bias[0] > bias[1] > bias[2] > 0.1
    assert list(variance) == sorted(variance) and gw.gae_errors(GRID, truth, 0.5)[0] == pytest.approx(0, abs=1e-12)


@given(seeds)
def test_the_tabular_gradient_is_autograds_of_the_ppo_loss(seed):
    rng = np.random.default_rng(seed)
    logits, old = rng.normal(size=(3, 4)), gw.softmax(rng.normal(size=(3, 4)))
    states, actions, advantages = rng.integers(3, size=20), rng.integers(4, size=20), rng.normal(size=20)
    leaf = torch.tensor(logits, requires_grad=True)
    policy = torch.distributions.Categorical(logits=leaf[states])
    old_log_probs = torch.tensor(old[states, actions]).log()
    loss = ppo.compute_ppo_loss(policy.log_prob(torch.tensor(actions)), old_log_probs, torch.tensor(advantages))[0]
    (expected,) = torch.autograd.grad(-20 * loss + 0.1 * policy.entropy().sum(), leaf)
    np.testing.assert_allclose(gw.ppo_gradient(logits, old, states, actions, advantages, 0.2, 0.1), expected, atol=1e-9)


@pytest.mark.parametrize(("flags", "optimum"), [([], -2.2), (["--seed", "2"], -2.2), (["--size", "3"], -1.25)])
def test_control_finds_an_optimal_policy(run, flags, optimum):
    learned, arrows, best = column(run("control", *flags), "Exact return, averaged over the starts", 1)
    assert arrows == best == optimum and learned > optimum - 0.1


@pytest.mark.parametrize(("typed", "message"), [
    ("episode --path 9 11 15", "impossible move from 9 to 11"),
    ("episode --path 3 4", "impossible move from 3 to 4"),
    ("episode --path 14 15 14", "after the goal"),
    ("episode --path 9 10", "end at the goal"),
    ("episode --path 9 99", "from 0 to 15"),
    ("trajectory --rewards 1 2", "equal length"),
    ("trajectory --gae-lambda 1.5", "--gae-lambda must be in [0, 1]"),
    ("trajectory --values 1 2 3 nan", "--values must be in"),
    ("compare --gae-lambda 0.5 -1", "--gae-lambda must be in [0, 1]"),
    ("--size 1000", "--size must be in [2, 10]"),
    ("compare --policy epsilon-greedy --epsilon 0 --slip 1", "cannot reach the goal"),
    ("bias-variance --policy epsilon-greedy --epsilon 0 --slip 1", "cannot reach the goal"),
    ("compare --size 10 --episodes 100000", "lower --episodes"),
    ("control --step-reward 1", "for ever"),
])  # fmt: skip
def test_mistakes_get_a_message(run, capsys, typed, message):
    with pytest.raises(SystemExit) as stop:
        run(*typed.split())
    assert stop.value.code and message in f"{stop.value.code}{capsys.readouterr().err}" and not Path("runs").exists()


def test_the_tour_needs_neither_matplotlib_nor_torch():
    code = "import sys; sys.modules['matplotlib'] = None; import gae_gridworld; gae_gridworld.main()"
    result = python("-c", f"{code}; assert 'torch' not in sys.modules")
    assert (result.returncode, result.stderr) == (0, "")
    tags = EventAccumulator(str(next(Path("runs").iterdir()))).Reload().Tags()
    assert tags["images"] == ["values"] and {"compare/MC", "bias-variance/MSE", "control/learned"} <= {*tags["scalars"]}

"""A user's own fork. Forks are the test of the design."""

import re
from pathlib import Path

import pytest
import torch
from helpers import ROOT, contents, curves, episodes, python, saved_state, small, summary, train, words

import ppo_continuous_action as ppo
import sac_continuous_action as sac
from onefile_rl import cli
from onefile_rl.errors import UserError
from onefile_rl.runs.scripts import import_file

SOURCE = Path(ppo.__file__).read_text()


def edited(*changes, name="fork.py"):
    source = SOURCE
    for old, new in changes:
        assert source.count(old) == 1
        source = source.replace(old, new)
    Path(name).write_text(source)
    return import_file(Path(name))


def test_the_fork_in_the_docs_applies_and_trains():
    hunks = re.findall(r"(?s)```diff\n(.*?)```", (ROOT / "docs/fork-a-script.md").read_text())
    sides = [
        ["".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-"] for hunk in hunks
    ]
    sides.append(("action_dim, gain=0.01", "action_dim, gain=100"))  # So that the means start out of bounds.
    folder = train(edited(*sides), env_id="Pendulum-v1", bound_coef=1e-6)
    assert max(value for _, value in curves(folder)["losses/bound_loss"]) > 0


WRAPPER = ("    # Add wrappers of", "    env = gym.wrappers.TransformReward(env, lambda r: 2 * r)  #")
OTHER_LOSS = ("args.vf_coef * value_loss", "2 * args.vf_coef * value_loss")


@pytest.mark.parametrize(("change", "name"), [(WRAPPER, "fork.py"), (OTHER_LOSS, "ppo_continuous_action.py")])
def test_the_stock_script_says_that_other_code_made_a_run(change, name, capsys):
    before = contents(folder := train(edited(change, name=name)))
    ppo.evaluate_saved(folder, ppo.Args(evaluate=folder))
    assert "other code made this run" in capsys.readouterr().err
    with pytest.raises(ppo.UserError, match="other code made .* --allow-other-code"):
        ppo.train(ppo.Args(resume=folder, total_timesteps=256))
    assert contents(folder) == before
    assert summary(ppo.train(ppo.Args(resume=folder, total_timesteps=256, allow_other_code=True)))["global_step"] == 256


def test_a_fix_to_ones_own_fork_resumes_and_both_versions_are_kept():
    folder = train(edited(WRAPPER))
    fixed = edited(WRAPPER, OTHER_LOSS)
    fixed.train(fixed.Args(resume=folder, total_timesteps=256))
    assert [OTHER_LOSS[1] in (folder / name).read_text() for name in ("fork.py", "fork.from-step-128.py")] == [
        False,
        True,
    ]
    unwrapped = edited(OTHER_LOSS)
    with pytest.raises(unwrapped.UserError, match="other code"):
        unwrapped.train(unwrapped.Args(resume=folder, total_timesteps=512))


def test_a_copy_with_other_comments_is_the_same_code(capsys):
    folder = train(edited(("\nALGORITHM", "\n# Mine.\n\nALGORITHM")))
    ppo.train(ppo.Args(resume=folder, total_timesteps=256))
    assert capsys.readouterr().err == "" and len(list(folder.glob("*.py"))) == 1


def test_a_forks_alias_is_used_even_at_the_default_value():
    alias = 'num_minibatches: Annotated[Count, tyro.conf.arg(aliases=["-m"])] = 4'
    fork = edited(("num_minibatches: Count = 4", alias))
    assert fork.parse_args(["-m", "7"]).num_minibatches == 7
    assert fork.parse_args(["-m", "4", "--preset", "reference"]).num_minibatches == 4


def test_a_forks_flags_may_have_plain_types():
    plain = "    count: int = 3\n    names: list[str] = field(default_factory=list)\n    vf_coef:"
    args = edited(("    vf_coef:", plain)).parse_args(["--count", "5"])
    assert (repr(args.count), args.names) == ("5", [])


def test_a_bug_in_a_forks_wrapper_keeps_its_traceback():
    with pytest.raises(TypeError, match="max_episode_steps"):
        train(edited((WRAPPER[0], "    env = gym.wrappers.TimeLimit(env)  #")))


def test_a_forks_own_nan_and_state_do_no_harm():
    fork = edited(
        ("        self.rewarded = False", "        self.mine = []\n        self.rewarded = False"),
        ("            run.tick()  # Saves", "            run.log({'charts/mine': math.nan})\n"
         "            state.mine.append(np.float32(envs.global_step))\n            run.tick()  # Saves"),
    )  # fmt: skip
    folder = fork.train(fork.Args(resume=train(fork), total_timesteps=192))
    assert saved_state(folder)["mine"] == [32, 64, 96, 128, 160, 192]


def test_after_an_envs_error_a_forks_own_count_agrees_with_the_runs():
    fork = edited(
        ("        self.rewarded = False", "        self.count = 0\n        self.rewarded = False"),
        ("envs.step(clipped_actions)\n", "envs.step(clipped_actions)\n        state.count += args.num_envs\n"),
    )
    with pytest.raises(FileNotFoundError):
        train(fork, env_kwargs={"bug_at": 25}, run_dir="run")
    assert saved_state(Path("run"))["count"] == saved_state(Path("run"))["envs"]["global_step"] == 48


def test_a_fork_with_a_scaler_of_its_own_is_fine_tuned_with_other_envs():
    fork = edited(
        ("        self.to_task_units =", "        self.costs = RewardScaler(args)\n        self.to_task_units =")
    )
    assert summary(train(fork, init_from=train(fork), num_envs=4))["global_step"] == 128


def test_a_fork_of_sac_may_rename_its_curves():
    Path("fork.py").write_text(Path(sac.__file__).read_text().replace('"qf_loss"', '"td_loss"'))
    assert "losses/td_loss" in curves(train(import_file(Path("fork.py"))))


MEMORY = """
        self.age = 0 if starts is None else torch.where(starts[:, None], 0, self.age)

    def mean(self, obs):
        self.age = self.age + 1
        return self.actor(obs) * 0 + self.age / 10

    age = 0
"""


def test_a_policy_with_a_memory_is_told_when_each_episode_begins(created):
    docstring = re.search(r'"""An episode begins.*"""\n', SOURCE)[0]
    fork = edited((docstring, docstring + MEMORY), ("    def mean(self, obs: Tensor)", "    def unused(self, obs)"))
    flags = {
        "env_kwargs": {"keep": True},
        "log_std_init": -20,
        "total_timesteps": 64,
        "eval_every": 32,
        "eval_episodes": 3,
    }
    fork.update = lambda *_: {}
    folder = train(fork, **flags)
    cut_short, evaluated = ([round(10 * action.item()) for action in env.actions] for env in (created[-4], created[-1]))
    assert cut_short[:7] == [1, 1, 2, 3, 1, 2, 3] and evaluated == [1, 2, 3] * 2
    policy = fork.load_policy(folder)
    assert [round(10 * policy(torch.zeros(1, 1)).item()) for _ in range(2)] == [1, 2]


def test_a_fork_of_an_earlier_release_is_pointed_to_the_changelog():
    Path("fork.py").write_text("def load_policy(folder): ...")
    with pytest.raises(UserError, match="CHANGELOG"):
        cli.run(["check", "Pendulum-v1", "--script", "fork.py"])


def test_workers_step_a_forks_own_envs():
    edited(WRAPPER)
    assert python("fork.py", *words(small(ppo, num_workers=2, run_dir="run"))).returncode == 0
    assert {row[1] for row in episodes(Path("run"))} == {6}

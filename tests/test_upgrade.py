"""A run folder that a release stored opens whole."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, contents, episodes, same, saved_state, summary

import ppo_continuous_action as ppo
import sac_continuous_action as sac
from onefile_rl import cli

STORED = sorted((ROOT / "tests/fixtures").glob("format-*/*"))


def copied(stored):
    return {"ppo": ppo, "sac": sac}[stored.name[:3]], Path(shutil.copytree(ROOT / "tests/fixtures" / stored, "run"))


def flags_of(script, folder):
    return script.read_run_file(folder / "config.json")["args"]


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_run_scores_the_same_exports_and_trains_on(stored, capsys):
    script, folder = copied(stored)
    before, rows, files, flags = summary(folder), episodes(folder), contents(folder), flags_of(script, folder)
    script.evaluate_saved(folder, script.Args(evaluate=folder))
    score = float(capsys.readouterr().out.split("eval_return")[1].split()[0])
    assert score == pytest.approx(before["eval_return"], rel=1e-3)
    assert cli.run(["export", str(folder), "--best", "--out", "policy.pt2"]) == 0 and contents(folder) == files
    script.train(script.Args(resume=folder, total_timesteps=2 * before["global_step"]))
    assert episodes(folder)[: len(rows)] == rows and len(episodes(folder)) > len(rows) > 0
    assert capsys.readouterr().err == ""  # So its episodes went on where they stood.
    assert flags_of(script, folder).items() >= (flags | {"total_timesteps": 2 * before["global_step"]}).items()
    assert json.loads((folder / "evaluation.json").read_text())["best_return"] >= before["eval_return"]
    assert summary(folder / f"finished-at-{before['global_step']}") == before


def restored(stored):
    """The state that was stored, and the present one that holds it before any further step."""
    script, folder = copied(Path(stored))
    old = saved_state(folder)
    (folder / "summary.json").unlink()
    return old, saved_state(script.train(script.Args(resume=folder)))


@pytest.mark.parametrize(("version", "order"), [(1, [0, 5, 6, 7, 8, 1, 2, 3, 4]), (4, range(11))])
def test_each_of_ppos_weights_keeps_its_own_moments_and_bases(version, order):
    """Format 1 numbered log_std, the actor's four and the critic's four. Now the actor's come last."""
    old, new = restored(f"format-{version}/ppo")
    for now, then in enumerate(order):
        assert same(new["optimizer"]["state"][now], old["optimizer"]["state"][then])
    assert same(new["soap"], old.get("soap", {}))
    assert torch.allclose(3 / new["scale_rewards"]["sizes"], old["agent"]["scale_reward.scale"].double())


@pytest.mark.parametrize("version", [1, 4])
def test_sac_keeps_its_replay_networks_and_optimisers(version):
    old, new = restored(f"format-{version}/sac")
    for name in "rows", "priorities":
        assert same(new["buffer"][name], old["buffer"][name]["__array__"])
    for name in "critics", "targets", "log_alpha", "updates":
        assert same(new[name], old[name])
    assert same(new["critic_optimizer"]["state"], old["critic_optimizer"]["state"])
    assert new["scale_rewards"]["statistics.scale"] == old["agent"]["scale_reward.scale"]


def test_sacs_moments_are_turned_back_from_soaps_bases():
    _, folder = copied(Path("format-4/sac"))
    checkpoint = torch.load(folder / "checkpoint.pt")
    turn = torch.eye(8).roll(1, dims=1)  # Adam saw G R, so its column j + 1 was the gradient's column j.
    checkpoint["state"]["critic_soap"][3] = turn  # After the two critics' moments, the second one's basis.
    torch.save(checkpoint, folder / "checkpoint.pt")
    old, new = checkpoint["state"], sac.read_run_file(folder / "checkpoint.pt")["state"]
    for name in "exp_avg", "exp_avg_sq":
        before, after = (state["critic_optimizer"]["state"][6][name] for state in (old, new))
        assert torch.equal(after, before.roll(-1, dims=1)) and not torch.equal(after, before)
    assert "critic_soap" not in new


def test_a_rule_becomes_the_value_that_it_had_come_to():
    flags = flags_of(ppo, ROOT / "tests/fixtures/format-4/ppo")
    assert (flags["gamma"], flags["gae_lambda"], flags["actor_lr_factor"]) == (1 - 0.1 / 200, 0.95, 3)
    _, folder = copied(Path("format-4/sac"))
    checkpoint, config = torch.load(folder / "checkpoint.pt"), json.loads((folder / "config.json").read_text())
    checkpoint["state"]["horizon"]["gamma"] = 0.995
    checkpoint["state"]["agent"]["scale_reward.scale"].fill_(0.25)
    config["args"] |= {"autotune": False, "raw_alpha": False, "alpha": 0.01}
    torch.save(checkpoint, folder / "checkpoint.pt")
    (folder / "config.json").write_text(json.dumps(config))
    assert (flags_of(sac, folder)["gamma"], flags_of(sac, folder)["alpha"]) == (0.995, 0.04)


def test_a_run_from_before_a_flag_existed_goes_on_without_it():
    flags = flags_of(ppo, ROOT / "tests/fixtures/format-1/ppo")
    assert [flags[name] for name in ("activation", "soap", "weight_decay", "obs_clip")] == ["tanh", False, 0, 10]
    assert flags_of(sac, ROOT / "tests/fixtures/format-1/sac")["recency"] == 0


def test_an_old_table_that_a_spreadsheet_saved_keeps_its_numbers_or_is_refused():
    _, folder = copied(Path("format-4/ppo"))
    (folder / "episodes.csv").write_text("global_step,return,length,seconds\n400,,200,0.5\n")
    before = contents(folder)
    with pytest.raises(ppo.UserError, match="cannot read .*episodes.csv.*Mend it"):
        ppo.train(ppo.Args(resume=folder, total_timesteps=512))
    assert contents(folder).items() >= before.items()
    (folder / "episodes.csv").write_text('global_step, return,length,seconds\n400,"-1,200",200,0.5\n')
    assert episodes(ppo.train(ppo.Args(resume=folder, total_timesteps=512)))[0] == (400, -1200, 200)

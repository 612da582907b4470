import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, curves, python, train
from matplotlib.image import imread

import ppo_continuous_action as ppo
from onefile_rl import cli, errors
from onefile_rl.reports import stats
from onefile_rl.reports.groups import find_runs, training_curve
from onefile_rl.runs.folders import read_episodes


def make_run(task, seed, score, **flags):
    (folder := Path("study", str(len(list(Path().glob("study/*")))))).mkdir(parents=True)
    flags = {"env_id": task, "seed": seed, "checkpoint_every": seed} | flags
    config = {"format_version": 1, "algorithm": "ppo", "script": "ppo_continuous_action.py", "args": flags}
    (folder / "config.json").write_text(json.dumps(config))
    half_written = "30," if score is None else ""
    (folder / "episodes.csv").write_text(f"global_step,return,length,seconds\n10,1,10,1\n20,2,10,2\n{half_written}")
    if score is not None:
        summary = {"global_step": 20, "seconds": 2, "train_return": None, "eval_return": score}
        (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def report(*flags):
    assert cli.run(["report", "study", *flags]) == 0
    with open("study/report/results.csv", encoding="utf-8") as file:
        return Path("study/report/report.md").read_text(encoding="utf-8"), list(csv.DictReader(file))


def test_groups_means_and_the_interquartile_mean():
    scores = {("A", 1): [0, 10], ("A", 2): [60, 100], ("B", 1): [-8, -10], ("B", 2): [-6, 0]}
    for (task, rate), values in scores.items():
        for seed, score in enumerate(values):
            make_run(task, seed, score, rate=rate, tied=2 * rate, gamma=0.9)
    make_run("A", 7, None, rate=1, tied=2, gamma=0.9)
    page, rows = report()
    assert [(r["task"], r["setting"], r["seeds"], r["unfinished"], float(r["eval_return"])) for r in rows] == [
        ("A", "ppo rate=1", "2", "1", 5), ("A", "ppo rate=2", "2", "0", 80),
        ("B", "ppo rate=1", "2", "0", -9), ("B", "ppo rate=2", "2", "0", -3),
    ]  # fmt: skip
    assert (float(rows[1]["low"]), float(rows[1]["high"])) == (60, 100)
    # Normalised, rate 1 has 0, 0.1, 0.2, 0 and rate 2 has 0.6, 1, 0.4, 1.
    assert "| ppo rate=1 | 2 + 2 | 0.050 |" in page and "| ppo rate=2 | 2 + 2 | 0.800 |" in page
    assert "2 seeds, 1 unfinished" in page and "rate=2 tied=4" in page and "gamma" not in page
    figures = {"curves_steps", "curves_minutes", "eval_steps", "eval_minutes", "iqm"}
    for kind in "png", "pdf":
        assert {path.stem for path in Path("study/report").glob(f"*.{kind}")} == figures
    assert "| ppo rate=2 | ppo rate=1 | 2 | 1.00 |" in page


def test_the_bootstrap_resamples_within_each_task():
    assert stats.estimate(stats.interquartile_mean, np.zeros(4), np.ones(4)) == (0.5, 0.5, 0.5)
    sample = np.random.default_rng(0).normal(size=400)
    mean = stats.estimate(np.mean, sample)
    assert mean.high - mean.low == pytest.approx(2 * 1.96 * sample.std() / 20, rel=0.1)


def test_a_mean_curve_ends_with_its_shortest_run():
    x = np.arange(101.0)
    grid, mean = stats.mean_curve([(x, x), (x[:51], 3 * x[:51])], points=6)
    assert grid.tolist() == [0, 10, 20, 30, 40, 50] and mean.value[1:-1] == pytest.approx([20, 40, 60, 80])


def test_one_seed_has_no_interval_and_a_repeat_is_not_a_second_seed():
    make_run("A", 1, 5)
    make_run("A", 1, 5)
    (make_run("A", 2, 9) / "config.json").write_text("{")
    page, (row,) = report()
    assert (row["seeds"], row["low"]) == ("1", "") and "repeats seed 1" in page and "damaged" in page


def test_users_names_stay_text():
    for seed, name in enumerate(["a|b <i> *x* [l](u)\nz", r"$\frac{$"]):
        make_run("=1+$\\x$", seed, seed, exp_name=name)
    page, rows = report()
    assert r"a\|b &lt;i&gt; \*x\* \[l\](u) z" in page and rows[0]["task"].startswith("'=")


def test_stored_runs_of_both_scripts_are_reported():
    shutil.copytree(ROOT / "tests/fixtures/format-1", "study")
    assert [(row["setting"], row["seeds"]) for row in report()[1]] == [("ppo", "1"), ("sac", "1")]


def test_no_runs_and_a_missing_extra_are_refused(monkeypatch):
    with pytest.raises(errors.UserError, match="no runs under"):
        cli.run(["report", "."])
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    with pytest.raises(errors.UserError, match="pip install matplotlib scipy"):
        cli.run(["report", "."])


def test_only_a_live_run_loses_a_last_line_that_has_no_end(tmp_path):
    (tmp_path / "episodes.csv").write_text('"global_step","return","length","seconds"\r\n3,1.5,3,0.1\r\n6,2.5,3,0.2')
    assert read_episodes(tmp_path).tolist() == [[3, 1.5, 0.1]]
    (tmp_path / "summary.json").touch()
    assert read_episodes(tmp_path).tolist() == [[3, 1.5, 0.1], [6, 2.5, 0.2]]


@pytest.mark.filterwarnings("error:constrained_layout not applied")
def test_legends_that_wrap_leave_room_for_the_curves():
    flags = [f"a_flag_with_a_long_name_{index}" for index in range(12)]
    for undone in flags:  # An ablation: every label names every flag.
        make_run("A", 1, 1, **{flag: flag != undone for flag in flags})
    report()
    picture = imread("study/report/curves_steps.png")
    assert picture[-1].min() == picture[:, -1].min() == 1  # White edges: no text runs off them.


def test_awkward_runs_are_read_rightly_or_left_out_with_a_note():
    make_run("A", 1, -0.04, num_workers=1)
    table = make_run("A", 2, -0.005, num_workers=4) / "episodes.csv"
    table.write_text("global_step;return;length;seconds\n10;1,5;10;1\n")
    make_run("A", 3, -0.06, num_workers=1).rename("elsewhere")
    Path("study/link").symlink_to(Path("elsewhere").resolve())
    Path("study/loop").symlink_to(Path("study").resolve())
    (make_run("A", 4, 1) / "episodes.csv").write_text("global_step,return,length,seconds\n10,nan,10,1\n")
    for damage in {"args": []}, {"args": {"seed": "x"}}, {"script": 5}:
        config = make_run("A", 5, 1) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | damage))
    page, (row,) = report()
    assert row["seeds"] == "3" and "| -0.04, -0.005, -0.06 |" in page and page.count("Left out") == 4
    assert read_episodes(table.parent).tolist() == [[10, 1.5, 1]]


def test_points_between_thousands_are_not_read_as_decimals(tmp_path):
    (tmp_path / "episodes.csv").write_text("global_step;return;length;seconds\n1.088;1,5;10;1\n")
    with pytest.raises(errors.UserError, match="thousands separators"):
        read_episodes(tmp_path)


def test_success_rates_and_runs_without_a_final_return():
    for seed, changes in enumerate([{"success_rate": 0.5}, {"success_rate": 1}, {"eval_return": None}]):
        path = make_run("A", seed, 7) / "summary.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    page, (row,) = report()
    assert (row["seeds"], row["success_rate"]) == ("2", "0.75") and "| 75% |" in page and "No final return" in page


def test_the_settings_table_is_true_of_every_task():
    make_run("A", 1, 1, rate=1, soap=False, steer=1)
    make_run("A", 1, 1, rate=2, soap=True, steer=1)
    make_run("B", 1, 1, rate=1, soap=True, steer=0)
    make_run("C", 1, 1, rate=1, soap=True, steer=0)
    page, _ = report()
    assert "| ppo rate=1 | A | rate=1 soap=false steer=1 |" in page
    assert "| ppo rate=1 | B, C | rate=1 soap=true steer=0 |" in page


def test_the_probability_of_improvement_counts_pairs_and_halves_ties():
    ours, theirs = [np.array([1.0, 3]), np.array([5.0])], [np.array([1.0, 2]), np.array([4.0, 6, 7, 8])]
    assert stats.probability_of_improvement(*ours, *theirs, axis=-1) == (2.5 / 4 + 1 / 4) / 2


def test_a_flag_can_name_tasks_and_a_small_difference_looks_small():
    for name, rate, score in ("reach", 1, 96.2), ("reach", 2, 94.7), ("push", 1, 9.62), ("push", 2, 9.47):
        make_run("Suite", 1, score, env_kwargs={"name": name}, rate=rate)
    page, rows = report("--task-flags", "env-kwargs")
    assert {row["task"] for row in rows} == {'Suite {"name": "push"}', 'Suite {"name": "reach"}'}
    assert "| ppo rate=1 | 1 + 1 | 1.000 |" in page and "| ppo rate=2 | 1 + 1 | 0.984 |" in page
    with pytest.raises(errors.UserError, match="no run has the flag"):
        report("--task-flags", "env-args")


def test_a_training_curve_begins_once_long_episodes_can_have_ended():
    early_successes = [[32 * length, 90, 0, length] for length in (100, 200)]
    later = [[32 * 999, 0, 0, 999], [40_000, 90, 0, 100]]
    assert training_curve(np.array(early_successes + later), num_envs=32)[1].tolist() == [0, 90]


def test_evaluation_curves_are_the_logged_ones():
    folder = train(ppo, env_id="toy_envs:Aim-v0", eval_every=32, run_dir="study/run")
    ((run,), _), logged = find_runs([folder]), curves(folder)
    for name, tag in ("eval", "eval/episodic_return"), ("success", "eval/success_rate"):
        np.testing.assert_allclose(np.transpose(run.curves[name]), logged[tag], rtol=1e-6)
    assert "success_minutes.png" in report()[0]


def test_an_ascii_locale_still_gets_its_files():
    make_run("Käfer-v0", 1, 5, exp_name="α").rename("study/größe")
    make_run("Käfer-v0", 1, None, exp_name="β").rename("study/süß")
    result = python("-m", "onefile_rl", "report", "study", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert result.returncode == 0 and "Käfer" in Path("study/report/report.md").read_text("utf-8"), result.stderr

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ENVIRON, python

from onefile_rl import cli
from onefile_rl.errors import UserError
from onefile_rl.studies.tune import compare, may_begin

# Stands in for a fork. Its return peaks at --x 3, except on Luck-v0, where only the search's seed rewards --x.
STUB = """
import json, pathlib, sys, time
flags = {"--x": "0"} | dict(zip(sys.argv[1::2], sys.argv[2::2]))
folder, x, seed = pathlib.Path(sys.argv[-1]), float(flags["--x"]), int(flags["--seed"])
folder.mkdir(exist_ok=True)
config = {"format_version": 2, "algorithm": "ppo", "script": "fork.py", "args": {"total_timesteps": 100}}
(folder / "config.json").write_text(json.dumps(config))
with open("calls", "a") as file:
    print(folder.name, file=file)
if x == 13:
    sys.exit("it diverged")
score = 100 - (x - 3) ** 2 if flags["--env-id"] != "Luck-v0" else 100 + x * (1 if seed == 1 else seed % 2 - 0.45)
(folder / "episodes.csv").write_text(f"global_step,return,length,seconds\\n25,{score},1,1\\n35,{score},1,1\\n")
while x and (pathlib.Path("hold").exists() or x == 9 and len(open("calls").readlines()) > 5):
    time.sleep(0.05)
(folder / "summary.json").write_text(json.dumps({"eval_return": score}))
"""


def command(*flags):
    Path("fork.py").write_text(STUB)
    return ["-m", "onefile_rl", "tune", "--script", "fork.py", "--out", "out", "--jobs", "1", *flags]


def calls():
    return Path("calls").read_text().split()


def test_it_finds_the_peak_survives_a_failure_and_continues():
    search = ["--env-ids", "A-v0", "B-v0", "--search", "x", "choice", "3", "5", "13"]
    result = python(*command(*search, "--trials", "8", "--", "--y", "a b"))
    assert result.returncode == 0 and "failed, exit status 1: it diverged" in result.stdout, result.stderr
    assert "Confirmed" in result.stdout and "A-v0, defaults: 91 (" in result.stdout
    assert result.stdout.splitlines()[-1] == "python fork.py --env-id B-v0 --x 3 --y 'a b'"
    before = calls()
    assert "[9/9]" in python(*command(*search, "--trials", "9", "--", "--y", "a b")).stdout
    assert {name.split("__")[0] for name in calls()[len(before) :]} == {"trial=8"}
    assert "had other flags after --" in python(*command(*search)).stderr


def test_luck_is_not_reported_as_a_gain():
    result = python(*command("--env-ids", "Luck-v0", "--search", "x", "linear", "1", "2", "--trials", "3"))
    assert "Not confirmed" in result.stdout and result.stdout.splitlines()[-1] == "python fork.py --env-id Luck-v0"


def test_a_hopeless_trial_is_stopped_early():
    result = python(*command("--search", "x", "choice", "2", "3", "4", "9", "--trials", "14"))
    assert "--x 9: pruned" in result.stdout and "--x 3: pruned" not in result.stdout


def test_an_interrupted_trial_is_resumed():
    Path("hold").touch()
    flags = command("--search", "x", "log", "1", "2", "--trials", "1")
    with subprocess.Popen([sys.executable, *flags], env=ENVIRON) as tuner:
        while not list(Path().glob("out/trial=0*/episodes.csv")) and tuner.poll() is None:
            time.sleep(0.05)
        tuner.send_signal(signal.SIGINT)
    Path("hold").unlink()
    assert tuner.returncode == 130 and "[1/1] --x 1." in python(*flags).stdout
    assert calls().count("trial=0__HalfCheetah-v5__seed=1") == 2


def test_the_interval_is_students():
    assert compare([11, 22, 33], [10, 20, 30]) == pytest.approx((2, 2 - 2.4841, 2 + 2.4841), abs=1e-4)


@pytest.mark.parametrize(("typed", "message"), [
    ("", "name a flag"), ("--search x", "needs a flag, a kind"), ("--search x cubic 1 2", "the kinds are"),
    ("--search x log 0 1", "cannot reach 0"), ("--search x linear 2 -1", "lower bound first"),
    ("--search x int 1 2.5", "whole"), ("--search x linear a b", "numbers"), ("--search seed int 1 5", "--seeds"),
    ("--search x int 1 2 -- --x 1", "twice"), ("--search x int 1 2 --confirm-seeds 1", "2 or more"),
])  # fmt: skip
def test_mistakes_get_a_message_and_no_folder(typed, message):
    with pytest.raises(UserError, match=message):
        cli.run(command(*typed.split())[2:])
    assert not Path("out").exists()


def test_with_many_slots_most_trials_still_follow_earlier_results():
    assert all(may_begin(number, running=number) for number in range(8))
    assert not may_begin(8, running=1) and may_begin(12, running=4) and not may_begin(13, running=5)

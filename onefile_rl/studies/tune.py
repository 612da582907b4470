"""`onefile-rl tune`: searching flags with Optuna, then checking the winner on seeds that the search never saw."""

import contextlib
import shlex
import sys
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState
from scipy import stats

from onefile_rl.errors import UserError
from onefile_rl.runs.folders import read_config, read_episodes, read_json
from onefile_rl.runs.identity import changed_task_code, fingerprint
from onefile_rl.runs.scripts import find_script
from onefile_rl.studies.backends import Place, Submit, open_backend
from onefile_rl.studies.grid import as_words, plan, split_commas
from onefile_rl.studies.job import Job
from onefile_rl.studies.search_space import Axis
from onefile_rl.studies.sweep import fraction_done, watch

CHECKS = (30, 50, 70)  # Per cent of the budget at which a trial in the worst quarter is stopped.
RANDOM_TRIALS = 8


@dataclass
class Search:
    """What was asked for."""

    script: Path
    out: Path
    env_ids: list[str]
    seeds: list[str]
    axes: list[Axis]
    shared: list[str]  # Flags for every run.
    source: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.script = find_script(self.script)
        self.source = self.script.read_bytes()
        self.env_ids, self.seeds = split_commas(self.env_ids), split_commas(self.seeds)
        plan([self.script], self.out, self.env_ids, self.seeds, [[axis.flag, "0"] for axis in self.axes], self.shared)

    def jobs(self, name: str, flags: list[str], seeds: list[str]) -> list[Job]:
        jobs = plan([self.script], self.out, self.env_ids, seeds, [], [*flags, *self.shared], prefix=name)
        for job in jobs:
            job.source = self.source
        return jobs

    def identity(self) -> dict[str, Any]:
        """Trials can be compared only while all of this stays the same."""
        searched = [list(axis) for axis in self.axes]
        typed = {"--env-ids": self.env_ids, "--seeds": self.seeds, "--search": searched, "flags after --": self.shared}
        return typed | {"code": fingerprint(self.source)}


def final_return(job: Job) -> float:
    summary = read_json(job.folder / "summary.json")
    score = summary.get("eval_return")
    if score is None:
        raise UserError(f"{job.folder} has no eval_return: tuning needs --eval-episodes above 0, and whole episodes")
    return score


def training_return(job: Job, percent: int) -> float | None:
    """The mean over the tenth of the budget before this point, once the run has passed it."""
    with contextlib.suppress(UserError):
        episodes = read_episodes(job.folder)
        percents = 100 * episodes[:, 0] / read_config(job.folder)["args"]["total_timesteps"]
        before = percents <= percent
        if before.any() and not before.all():
            return episodes[before & (percents > percents[before][-1] - 10), 1].mean()
    return None


class Yardstick:
    """Makes tasks comparable. The defaults' final return scores 0, and 1 is as much again as they learned."""

    def __init__(self, defaults: list[Job]) -> None:
        self.zero, self.unit = {}, {}
        for task in {job.task for job in defaults}:
            jobs = [job for job in defaults if job.task == task]
            self.zero[task] = np.mean([final_return(job) for job in jobs])
            firsts = np.concatenate([read_episodes(job.folder)[:10, 1] for job in jobs])
            learned = abs(self.zero[task] - firsts.mean()) if len(firsts) else 0
            self.unit[task] = max(learned, 0.1 * abs(self.zero[task])) or 1

    def score(self, jobs: list[Job], returns: list[Any]) -> float:
        scores = [(value - self.zero[job.task]) / self.unit[job.task] for job, value in zip(jobs, returns, strict=True)]
        return float(np.mean(scores))


@dataclass
class Trial:
    """A trial under way."""

    optuna_trial: optuna.Trial
    flags: list[str]
    jobs: list[Job]
    futures: list[Future[str | None]]
    checks_left: list[int]

    def prune_if_hopeless(self, yardstick: Yardstick) -> None:
        while self.checks_left:
            returns = [training_return(job, self.checks_left[0]) for job in self.jobs]
            if None in returns:
                return
            self.optuna_trial.report(yardstick.score(self.jobs, returns), self.checks_left.pop(0))
            if not all(future.done() for future in self.futures) and self.optuna_trial.should_prune():
                self.stop()

    def stop(self) -> None:
        self.checks_left = []
        for job in self.jobs:
            job.ask_to_stop()

    def failure(self) -> str | None:
        for job, future in zip(self.jobs, self.futures, strict=True):
            if future.done() and not job.stop_file.exists() and (problem := future.exception() or future.result()):
                return f"{problem} (log: {job.log})"
        return None


def open_study(search: Search) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    journal = str(search.out / "trials.log")
    Path(f"{journal}.lock").unlink(missing_ok=True)  # The folder is locked already, so this one is stale.
    storage = JournalStorage(JournalFileBackend(journal, JournalFileOpenLock(journal)))
    pruner = optuna.pruners.PercentilePruner(75, n_startup_trials=4)
    study = optuna.create_study(
        storage=storage, study_name="tune", direction="maximize", pruner=pruner, load_if_exists=True
    )
    study.sampler = optuna.samplers.TPESampler(
        seed=len(study.trials), n_startup_trials=RANDOM_TRIALS, constant_liar=True
    )
    earlier = study.user_attrs.get("identity") or search.identity()
    for name, value in search.identity().items():
        if value != earlier[name]:
            raise UserError(f"the search in {search.out} had other {name} ({earlier[name]}): choose another --out")
    return study


def start_trial(search: Search, optuna_trial: optuna.Trial, submit: Submit) -> Trial:
    flags = [word for axis in search.axes for word in as_words(axis.flag, axis.suggest(optuna_trial))]
    optuna_trial.set_user_attr("flags", flags)
    jobs = search.jobs(f"trial={optuna_trial.number}", flags, search.seeds)
    return Trial(optuna_trial, flags, jobs, [submit(job) for job in jobs], list(CHECKS))


def end_trial(study: optuna.Study, trial: Trial, yardstick: Yardstick) -> str:
    if problem := trial.optuna_trial.user_attrs.get("problem"):
        study.tell(trial.optuna_trial, state=TrialState.FAIL)
        return f"failed, {problem}"
    if not all((job.folder / "summary.json").exists() for job in trial.jobs):
        study.tell(trial.optuna_trial, state=TrialState.PRUNED)
        return "pruned"
    returns = [final_return(job) for job in trial.jobs]
    study.tell(trial.optuna_trial, score := yardstick.score(trial.jobs, returns))
    return f"score {score:+.3f}, mean return {np.mean(returns):.5g}"


def may_begin(number: int, running: int) -> bool:
    """However many slots there are, a trial after the random ones waits for most of the results before it."""
    ended = number - running
    return number < RANDOM_TRIALS or ended >= max(RANDOM_TRIALS, 2 * running)


def run_trials(
    search: Search, study: optuna.Study, count: int, yardstick: Yardstick, submit: Submit, slots: int
) -> None:
    interrupted = study.get_trials(states=[TrialState.RUNNING])
    running = [start_trial(search, optuna.Trial(study, trial._trial_id), submit) for trial in interrupted]
    last_line = time.monotonic()
    while running or len(study.trials) < count:
        pending = [future for trial in running for future in trial.futures if not future.done()]
        if len(pending) < slots and len(study.trials) < count and may_begin(len(study.trials), len(running)):
            running.append(start_trial(search, study.ask(), submit))
            continue
        wait(pending, timeout=1, return_when=FIRST_COMPLETED)
        for trial in list(running):
            has_ended = all(future.done() for future in trial.futures)
            if problem := trial.failure():
                trial.optuna_trial.set_user_attr("problem", problem)
                trial.stop()
            trial.prune_if_hopeless(yardstick)
            if has_ended:
                running.remove(trial)
                outcome = end_trial(study, trial, yardstick)
                print(f"[{trial.optuna_trial.number + 1}/{count}] {shlex.join(trial.flags)}: {outcome}", flush=True)
                last_line = time.monotonic()
        if time.monotonic() - last_line > 60:
            last_line = time.monotonic()
            parts = sum(np.mean([fraction_done(job) for job in trial.jobs]) for trial in running)
            print(f"{(len(study.trials) - len(running) + parts) / count:.0%} of the search done", flush=True)


def run_all(jobs: list[Job], submit: Submit) -> list[tuple[Job, str]]:
    waiting = [job for job in jobs if not job.is_finished()]
    return watch({submit(job): job for job in waiting}) if waiting else []


def require_success(failures: list[tuple[Job, str]]) -> None:
    for job, problem in failures:
        raise UserError(f"a run with the default flags failed, {problem} (log: {job.log})")


def compare(ours: list[float], defaults: list[float]) -> tuple[float, float, float]:
    """The mean gain and its 95% interval. Runs are paired by seed, since a seed also fixes the evaluation's starts."""
    gains = np.subtract(ours, defaults)
    margin = stats.t.ppf(0.975, len(gains) - 1) * gains.std(ddof=1) / np.sqrt(len(gains))
    return gains.mean(), gains.mean() - margin, gains.mean() + margin


def confirm(search: Search, best: optuna.trial.FrozenTrial, count: int, yardstick: Yardstick, submit: Submit) -> bool:
    """Whether the winner beats the defaults on fresh seeds. The best of many trials is partly the luckiest."""
    first = max(map(int, search.seeds)) + 1000
    seeds = [str(seed) for seed in range(first, first + count)]
    flags = best.user_attrs["flags"]
    print(f"Best in the search: {shlex.join(flags)}. Checking it on the fresh seeds {' '.join(seeds)}.", flush=True)
    defaults, winner = search.jobs("defaults", [], seeds), search.jobs(f"trial={best.number}", flags, seeds)
    failures = run_all(defaults + winner, submit)
    require_success([(job, problem) for job, problem in failures if job in defaults])
    for job, problem in failures:
        print(f"Not confirmed: it failed on a fresh seed, {problem} (log: {job.log})")
        return False

    scores = []
    for name, jobs in ("defaults", defaults), ("tuned", winner):
        for task in search.env_ids:
            returns = [final_return(job) for job in jobs if job.task == task]
            print(f"  {task}, {name}: {np.mean(returns):.5g} ({', '.join(f'{value:.5g}' for value in returns)})")
        by_seed = [[job for job in jobs if job.seed == seed] for seed in seeds]
        scores.append([yardstick.score(group, [final_return(job) for job in group]) for group in by_seed])
    gain, low, high = compare(scores[1], scores[0])
    verdict = "Confirmed: it beats the defaults" if low > 0 else "Not confirmed: its lead in the search may be luck"
    print(f"{verdict}. Its score is {gain:+.3f} above theirs, with the 95% interval {low:+.3f} to {high:+.3f}.")
    if low <= 0 < gain:
        print("More --confirm-seeds would narrow the interval.")
    return bool(low > 0)


def tune(search: Search, trials: int, confirm_seeds: int, place: Place) -> int:
    with open_backend(search.out, place) as (submit, slots):
        study = open_study(search)
        print(f"{trials} trials in {search.out}, {len(study.trials)} begun before, {place}", flush=True)
        defaults = search.jobs("defaults", [], search.seeds)
        if any(changed_task_code(job.folder) for job in defaults if job.is_finished()):
            raise UserError(f"the task has changed since the search in {search.out} began: choose another --out")
        require_success(run_all(defaults, submit))
        yardstick = Yardstick(defaults)
        study.set_user_attr("identity", search.identity())
        run_trials(search, study, trials, yardstick, submit, slots)
        if not study.get_trials(states=[TrialState.COMPLETE]):
            print(
                "error: no trial finished: see the logs above, mend --search, and choose another --out", file=sys.stderr
            )
            return 1
        confirmed = confirm(search, study.best_trial, confirm_seeds, yardstick, submit)
    flags = study.best_trial.user_attrs["flags"] if confirmed else []
    print("The best command line:" if confirmed else "The best command line, as far as is known, has the defaults:")
    for task in search.env_ids:
        print(shlex.join(["python", str(search.script), "--env-id", task, *flags, *search.shared]))
    return 0

"""Following a run as it trains: its progress, its warnings, and whatever mirrors or films it."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
from tqdm import tqdm

from onefile_rl.extras.console import say, warn
from onefile_rl.extras.outliers import Outliers
from onefile_rl.extras.tracking import Tracker
from onefile_rl.extras.video import Filmer
from onefile_rl.runs.protocol import Episode, JsonObject, Run, Script


def warn_of_cut_episodes(is_unstable: bool) -> None:
    if is_unstable:
        warn("the simulation went unstable in evaluation episodes, which ended there, so the return is partial")
    else:
        warn("evaluation cut an episode, so the return is partial: raise --eval-max-steps, or set a time limit")


class Watcher:
    def __init__(self, run: Run, tracker: Tracker | None, filmer: Filmer | None) -> None:
        self.run, self.tracker, self.filmer, self.outliers = run, tracker, filmer, Outliers()
        self.log_episodes, run.envs.on_step = run.envs.on_step, self.on_step
        run.on_log = self.on_log
        self.last_line = time.monotonic()
        self.was_rewarded = run.envs.global_step > 0
        self.has_seen_an_episode = self.has_seen_a_blow_up = self.has_seen_a_partial_return = False

    def on_step(self, next_obs: np.ndarray, rewards: np.ndarray, episodes: dict[int, Any]) -> None:
        self.log_episodes(next_obs, rewards, episodes)
        self.outliers.add(next_obs, rewards, self.run.envs.global_step)
        self.was_rewarded = self.was_rewarded or bool(rewards.any())
        for episode in episodes.values():
            self.on_episode(episode)

    def on_episode(self, episode: Episode) -> None:
        if episode.ending == "unstable" and not self.has_seen_a_blow_up:
            self.has_seen_a_blow_up = True
            warn(f"the simulation went unstable at step {self.run.envs.global_step}: check the gears and the timestep")
        if episode.ending == "whole" and not self.has_seen_an_episode:
            self.has_seen_an_episode = True
            found = {*episode.terms, *(name.partition("/")[0] for name in episode.terms)}
            if missing := set(self.run.args.log_info) - found:
                warn(f"--log-info: the first episode's info had no number called {', '.join(sorted(missing))}")

    def on_log(self, values: JsonObject, step: int) -> None:
        if self.tracker:
            self.tracker.log(values, step)
        if "charts/SPS" in values and self.run.bar.disable:  # There is no terminal.
            self.print_progress(step, values["charts/SPS"])
        if "eval/partial_return" in values and not self.has_seen_a_partial_return:
            self.has_seen_a_partial_return = True
            warn_of_cut_episodes("eval/unstable_rate" in values)
        if self.filmer and values.keys() & {"eval/episodic_return", "eval/partial_return"}:
            self.filmer.film_in_background()

    def print_progress(self, step: int, rate: float) -> None:
        budget, recent = self.run.args.budget, self.run.recent_return()
        if time.monotonic() - self.last_line > 10 or step >= budget:
            self.last_line, left = time.monotonic(), tqdm.format_interval(max(0, budget - step) / rate)
            score = "no episode yet" if recent is None else f"return {recent:.1f}"
            say(f"step {step}/{budget}, {score}, {rate:.0f} steps/s, {left} left")

    def on_finish(self) -> None:
        if self.run.unstable_episodes:
            warn(f"the simulation went unstable in {self.run.unstable_episodes} training episodes")
        if not self.was_rewarded:
            warn("every reward was 0, so there was nothing to learn from: add a shaping term")
        if self.filmer and not self.run.stop_signal:
            self.filmer.film_now()


def answer_ctrl_c() -> None:
    """The run puts the handler from before its own back, so this one needs no undoing."""
    ask_to_stop: Any = signal.getsignal(signal.SIGINT)

    def answer(number: int, frame: FrameType | None) -> None:
        ask_to_stop(number, frame)
        os.write(2, b"\nSaving after this update. Another Ctrl-C quits at once, without saving.\n")

    if os.isatty(2) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, answer)


@contextlib.contextmanager
def watching(script: Script, run: Run, home: Path) -> Iterator[None]:
    say("", end="")  # Flushes what the run has printed so far.
    answer_ctrl_c()
    flags = script.read_run_file(run.folder / "config.json")["args"]
    if run.envs.global_step == 0:
        run.writer.add_text("hyperparameters", "\n".join(f"    {name}: {value}" for name, value in flags.items()))
    with contextlib.ExitStack() as cleanup:
        tracker = cleanup.enter_context(Tracker(run, flags)) if run.args.track else None
        filmer = (
            cleanup.enter_context(contextlib.closing(Filmer(script, run, home))) if run.args.capture_video else None
        )
        watcher = Watcher(run, tracker, filmer)
        yield
        watcher.on_finish()

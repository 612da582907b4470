"""The one object through which a training script reaches the package. None of it changes what is learned."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import filelock
import gymnasium as gym

from onefile_rl.errors import UserError
from onefile_rl.extras import finetune, flags, memory, opening, tracking, trial, video, watching, wording
from onefile_rl.extras.batch import Batch
from onefile_rl.extras.batched_envs import BatchOfOne, make_batched
from onefile_rl.extras.console import warn
from onefile_rl.extras.workers import Workers, start_workers
from onefile_rl.runs.files import read_file
from onefile_rl.runs.folders import FORMAT_VERSION, read_config
from onefile_rl.runs.identity import made_by_other_code
from onefile_rl.runs.protocol import Flags, JsonObject, Policy, Run, Script, State

__all__ = ["Extras", "Script"]


class Training(threading.local):
    """What the present thread's run has set up."""

    home: Path
    cleanup: contextlib.ExitStack
    memory = 0.0


class Extras:
    def __init__(self, script: Script) -> None:
        if script.format_version != FORMAT_VERSION:
            raise script.error(f"{script.path} is of another release than the onefile-rl package: see CHANGELOG.md")
        self.script, self.present = script, Training()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker is sent the script's code by value, and runs it as a lone copy would: there, this is None."""
        return type(None), ()

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Whoever calls a script catches the script's own UserError."""
        try:
            with wording.explaining_a_full_disk():
                yield
        except UserError as error:
            raise self.script.error(str(error)) from error

    def main(self) -> contextlib.AbstractContextManager[None]:
        return wording.quiet_endings(self.script.error)

    # -------- Flags and files --------

    def vet_flags[Args: Flags](self, typed: Args) -> Args:
        with self.errors():
            flags.refuse_conflicts(typed)
            has_begun = typed.resume and (typed.resume / "config.json").exists()
            if typed.init_from and not has_begun:
                return cast(Args, finetune.inherit_flags(self.script, typed, typed.init_from))
        return typed

    def vet_saved_flags(self, folder: Path, given: JsonObject) -> JsonObject:
        with self.errors():
            return flags.vet_saved_flags(self.script, folder, given)

    def read(self, path: Path, load: Callable[[], JsonObject]) -> JsonObject:
        with self.errors():
            return read_file(path, load, self.script.algorithm)

    def is_finished(self, folder: Path, args: Flags) -> bool:
        return opening.is_finished(self.script, folder, args)

    @contextlib.contextmanager
    def checking_policy(self, policy: Policy, record: JsonObject) -> Iterator[None]:
        """Around the loading of its weights. They must give the actions that they gave when they were saved."""
        obs, actions = record["probe"]
        with contextlib.suppress(RuntimeError):
            yield
            policy.reset()
            if (policy(obs) - actions).abs().max() <= 1e-3 * actions.abs().max() + 1e-6:
                return
        raise self.script.error("the saved policy does not fit this script's network: use the fork that made it")

    # -------- Training --------

    @contextlib.contextmanager
    def training(self, args: Flags) -> Iterator[None]:
        """Around a whole run. It first tries the task, so that a refusal leaves no folder."""
        with self.errors(), warnings.catch_warnings(), contextlib.ExitStack() as cleanup:
            warnings.filterwarnings("ignore", ".*is out of date")
            self.present.home, self.present.cleanup, self.present.memory = Path.cwd(), cleanup, 0
            if args.evaluate:
                raise UserError("train() does not evaluate: use --evaluate on the command line, or load_policy()")
            if args.track:
                tracking.require_wandb()
            if args.compile:
                from onefile_rl.extras.compiling import prepare

                prepare()
            with contextlib.chdir(self.present.home), trial.seeded(args.seed):
                if args.capture_video:
                    video.require_camera(self.script, args)
                trial.try_for_training(self.script, args)
            yield

    def start_workers(self, args: Flags, cuts: list[int]) -> Workers | None:
        with contextlib.chdir(self.present.home):
            return start_workers(self.script, args, cuts)

    def batch_of_one(self, args: Flags, **kwargs: Any) -> gym.Env[Any, Any]:
        with self.errors():
            return BatchOfOne(make_batched(args, 1, **kwargs))

    def open_batch(self, args: Flags) -> Batch:
        with self.errors():
            return Batch(self.script, args)

    def require_memory(self, floats: int, what: str, flag_to_lower: str) -> None:
        memory.require_memory(4 * floats, what, flag_to_lower)
        self.present.memory += 4 * floats

    def load_networks(self, args: Flags, state: State) -> None:
        assert args.init_from
        finetune.load_networks(self.script, args, args.init_from, state)

    @contextlib.contextmanager
    def claiming(self, args: Flags) -> Iterator[None]:
        """Around the making and locking of the folder."""
        self.present.cleanup.enter_context(memory.wait_for_room(self.present.memory))
        try:
            yield
        except filelock.Timeout as error:
            advice = f"stop it, or if none is, delete {error.lock_file}"
            raise UserError(f"another process is writing this run: {advice}") from None
        except OSError as error:
            place = args.resume or args.run_dir or "runs"
            raise UserError(f"cannot write and lock {place} ({error.strerror}): choose another --run-dir") from error

    def opening(self, run: Run, has_begun: bool) -> contextlib.AbstractContextManager[None]:
        return opening.opening(self.script, run, has_begun)

    def watching(self, run: Run) -> contextlib.AbstractContextManager[None]:
        return watching.watching(self.script, run, self.present.home)

    def compile(self, step: Callable[..., Any], args: Flags) -> Callable[..., Any]:
        from onefile_rl.extras.compiling import CompiledStep

        return CompiledStep(step, args.cuda)

    # -------- --evaluate --------

    @contextlib.contextmanager
    def evaluating(self, folder: Path, args: Flags, record: JsonObject) -> Iterator[None]:
        script, folder, step = self.script, folder.absolute(), record["global_step"]
        with self.errors(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")
            policy = script.rebuild_policy(record, args)
            with contextlib.chdir("."), trial.seeded(args.seed):
                if args.capture_video:
                    video.require_camera(script, args)
                trial.try_for_evaluation(script, args, record["spaces"])
            if made_by_other_code(folder, script.path.name, script.source):
                own = read_config(folder)["script"]
                warn(f"other code made this run, so the task may differ here: evaluate it with its own {own}")
            which, how = "best" if args.best else "latest", "sampled" if args.sampled else "deterministic"
            print(f"{args.env_id}, {which} policy (step {step}), {how}")
            yield
            if args.capture_video:
                video.film_into_run(script, policy, args, folder, step)

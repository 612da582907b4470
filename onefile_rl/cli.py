"""The `onefile-rl` command. Each subcommand imports its module when it is chosen, since they need different extras."""

import io
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro
from tyro.conf import Positional, UseAppendAction, arg
from tyro.constructors import PrimitiveConstructorSpec

from onefile_rl.errors import UserError, require_extra
from onefile_rl.studies.backends import Place


def parse_count(words: list[str]) -> int:
    number = float(words[0])
    if not number.is_integer() or not 1 <= number <= 10_000:
        raise ValueError(f"give a whole number from 1 to 10000, not {words[0]}")
    return int(number)


def parse_json(words: list[str]) -> Any:
    try:
        return json.loads(words[0])
    except ValueError, RecursionError:
        raise ValueError("""expected a JSON object such as '{"xml_file": "./robot.xml"}'""") from None


def one_word(label: str, parse: Any, kind: type) -> Any:
    return PrimitiveConstructorSpec(1, label, parse, lambda value: isinstance(value, kind), lambda value: [str(value)])


Count = Annotated[int, one_word("INT", parse_count, int)]
Location = Annotated[Path, one_word("PATH", lambda words: Path(words[0]).expanduser(), Path)]
JsonObject = Annotated[Any, one_word("JSON", parse_json, dict)]


@dataclass(kw_only=True)
class Study:
    """The flags that sweep and tune share."""

    out: Location  # The study's folder; the same command again continues it.
    env_ids: tuple[str, ...] = ("HalfCheetah-v5",)  # The tasks.
    seeds: tuple[str, ...] = ("1",)  # The seeds.
    cores_per_run: Count = 1  # Cores to set aside for each run.
    jobs: Count | None = None  # Runs at a time on this machine; left out, as many as fit its cores.
    ray_address: str | None = None  # Run on the Ray cluster at this HOST:PORT.

    def place(self) -> Place:
        return Place(self.jobs, self.cores_per_run, self.ray_address)


@dataclass(kw_only=True)
class Sweep(Study):
    """Run a grid of tasks, seeds and flags. Whatever follows -- goes to every run."""

    # Training scripts: paths, or the names of installed ones. Each runs the whole grid.
    script: Annotated[UseAppendAction[list[list[Location]]], arg(metavar="PATH ...")] = field(default_factory=list)
    # As in --vary learning-rate 1e-4 3e-4, or --vary norm-obs true false.
    vary: Annotated[UseAppendAction[list[list[str]]], arg(metavar="FLAG VALUE ...")] = field(default_factory=list)
    dry_run: bool = False  # Print the commands, and run nothing.

    def run(self, shared: list[str]) -> int:
        from onefile_rl.studies.grid import plan
        from onefile_rl.studies.sweep import sweep

        scripts = [path for paths in self.script for path in paths]
        jobs = plan(scripts, self.out, list(self.env_ids), list(self.seeds), self.vary, shared)
        return sweep(jobs, self.place(), self.dry_run)


@dataclass(kw_only=True)
class Tune(Study):
    """Search flags for the best final return. Whatever follows -- goes to every run."""

    script: Location  # A training script: a path, or the name of an installed one.
    # As in --search learning-rate log 1e-4 1e-2; the kinds are log, linear, int and choice.
    search: Annotated[UseAppendAction[list[list[str]]], arg(metavar="FLAG KIND VALUE ...")] = field(
        default_factory=list
    )
    trials: Count = 20  # Settings to try, each on every task and seed.
    confirm_seeds: Count = 5  # Fresh seeds on which the winner meets the defaults.

    def run(self, shared: list[str]) -> int:
        require_extra("tune", "optuna", "scipy")
        from onefile_rl.studies.search_space import USAGE, parse_axis
        from onefile_rl.studies.tune import Search, tune

        if not self.search:
            raise UserError(f"name a flag to search, {USAGE}")
        if self.confirm_seeds < 2:
            raise UserError("--confirm-seeds must be 2 or more, as one seed cannot tell a gain from luck")
        axes = [parse_axis(words) for words in self.search]
        search = Search(self.script, self.out, list(self.env_ids), list(self.seeds), axes, shared)
        return tune(search, self.trials, self.confirm_seeds, self.place())


@dataclass
class Report:
    """Plot and tabulate the runs under some folders."""

    folders: Positional[list[Location]]  # Folders that hold runs, at any depth.
    out: Location | None = None  # Where the report goes; left out, report/ in the first folder.
    task_flags: tuple[str, ...] = ()  # Flags whose values name tasks and not settings, such as env-kwargs.

    def run(self) -> int:
        require_extra("plot", "matplotlib", "scipy")
        from onefile_rl.reports.report import report

        if not self.folders:
            raise UserError("name a folder of runs, as in: onefile-rl report runs")
        report(self.folders, self.out or self.folders[0] / "report", self.task_flags)
        return 0


@dataclass
class Export:
    """Write a run's policy as ONNX or as a torch.export program."""

    folder: Positional[Location]  # The run.
    format: Literal["onnx", "torch"] | None = None  # Left out, torch if --out ends in .pt2, and otherwise onnx.
    out: Location | None = None  # The file to write; left out, policy.onnx or policy.pt2 in the run's folder.
    best: bool = False  # The best policy, not the latest.
    script: Location | None = None  # The fork that made the run, if it is not in the working folder.

    def run(self) -> int:
        as_onnx = self.format == "onnx" if self.format else not (self.out and self.out.suffix == ".pt2")
        if as_onnx:
            require_extra("onnx", "onnx", "onnxscript", "onnxruntime")
        from onefile_rl.commands.export import export

        export(self.folder, as_onnx, self.out, self.best, self.script)
        return 0


@dataclass
class Play:
    """Watch a run's policy in MuJoCo's viewer, or film it."""

    folder: Positional[Location]  # The run.
    video: Location | None = None  # Film one episode into this .mp4 or .gif, and open no window.
    size: tuple[Count, Count] = (640, 480)  # The video's width and height.
    seconds: float | None = None  # Stop after this long; left out, a video has at most 60.
    best: bool = False  # The best policy, not the latest.
    script: Location | None = None  # The fork that made the run, if it is not in the working folder.

    def run(self) -> int:
        from onefile_rl.commands.play import play

        play(self.folder, self.best, self.script, self.video, self.size, self.seconds)
        return 0


@dataclass
class Check:
    """Say whether a task will train and resume. The status is 1 if it cannot be trained on."""

    env_id: Positional[str]  # The task; module:Name-v0 imports the module first.
    env_kwargs: JsonObject = field(default_factory=dict)  # Arguments for the task's constructor.
    wrappers: tuple[str, ...] = ()  # Callables from env to env, each as module:name, applied in order.
    vectorized: bool = False  # The task is one batched env.
    script: Location = Path("ppo_continuous_action")  # The script that is to train on it, if that is a fork.

    def run(self) -> int:
        from onefile_rl.commands.check import check

        return check(
            self.script,
            env_id=self.env_id,
            env_kwargs=self.env_kwargs,
            wrappers=self.wrappers,
            vectorized=self.vectorized,
        )


def run(argv: list[str]) -> int:
    passes_flags_on = argv[:1] in (["sweep"], ["tune"])
    split = argv.index("--") if passes_flags_on and "--" in argv else len(argv)
    commands: Any = Check | Sweep | Tune | Report | Play | Export
    about = "Examine a task, run studies, and report on, watch or export the runs of any fork."
    command, unknown = tyro.cli(
        commands, args=argv[:split], prog="onefile-rl", description=about, return_unknown_args=True
    )
    if unknown:
        hint = "the script's own flags go after --" if passes_flags_on else f"see onefile-rl {argv[0]} --help"
        raise UserError(f"unrecognized arguments: {' '.join(unknown)}; {hint}")
    return command.run(argv[split + 1 :]) if passes_flags_on else command.run()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A user's names may be more than the locale can show.
    try:
        argv, sys.argv = sys.argv[1:], sys.argv[:1]  # An env may parse them too.
        sys.exit(run(argv))
    except (UserError, PermissionError, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

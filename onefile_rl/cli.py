"""The `onefile-rl` command."""

import argparse
import os
import sys
from pathlib import Path

from onefile_rl.errors import UserError, require_extra


def count(word: str) -> int:
    if int(word) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {word}")
    return int(word)


def path(word: str) -> Path:
    return Path(word).expanduser()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("onefile-rl", description="Sweep, report on and export the runs of any fork.")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "Run a grid of tasks, seeds and flags. Whatever follows -- goes to every run."
    add = commands.add_parser("sweep", help=about, description=about, allow_abbrev=False).add_argument
    add("--script", type=path, required=True, help="a training script: a path, or the name of an installed one")
    add("--out", type=path, required=True, help="the study's folder; the same command again continues it")
    add("--env-ids", nargs="+", default=["HalfCheetah-v5"], metavar="ID", help="default: HalfCheetah-v5")
    add("--seeds", nargs="+", default=["1"], metavar="SEED", help="default: 1")
    add("--vary", nargs="+", action="append", default=[], metavar=("FLAG", "VALUE"),
        help="as in --vary learning-rate 1e-4 3e-4, or --vary norm-obs true false; may be repeated")  # fmt: skip
    add("--cores-per-run", type=count, default=1, metavar="N", help="cores to set aside for each run (default: 1)")
    add("--jobs", type=count, metavar="N", help="runs at a time on this machine (default: as many as fit the cores)")
    add("--ray-address", metavar="HOST:PORT", help="run on this Ray cluster")
    add("--dry-run", action="store_true", help="print the commands, and run nothing")

    about = "Plot and tabulate the runs under some folders."
    add = commands.add_parser("report", help=about, description=about).add_argument
    add("folders", type=path, nargs="+", metavar="DIR")
    add("--out", type=path, help="where the report goes (default: report/ in the first folder)")

    about = "Write a run's policy as ONNX or as a torch.export program."
    add = commands.add_parser("export", help=about, description=about).add_argument
    add("folder", type=path, metavar="DIR")
    add("--format", choices=["onnx", "torch"], help="default: torch if --out ends in .pt2, and otherwise onnx")
    add("--out", type=path, help="the file to write (default: policy.onnx or policy.pt2 in the run's folder)")
    add("--best", action="store_true", help="the best policy, not the latest")
    add("--script", type=path, help="the fork that made the run, if it is not in the working folder")
    return parser


def run(argv: list[str]) -> int:
    split = argv.index("--") if argv[:1] == ["sweep"] and "--" in argv else len(argv)
    parser = make_parser()
    args, unknown = parser.parse_known_args(argv[:split])
    if unknown:
        hint = "; the script's own flags go after --" if args.command == "sweep" else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")

    # Each command is imported when it is chosen, since they need different extras.
    if args.command == "sweep":
        from onefile_rl.grid import plan
        from onefile_rl.sweep import sweep

        jobs = plan(args.script, args.out, args.env_ids, args.seeds, args.vary, argv[split + 1 :])
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        slots = args.jobs or max(1, cores // args.cores_per_run)
        return sweep(jobs, slots, args.cores_per_run, args.ray_address, args.dry_run)
    if args.command == "report":
        require_extra("plot", "matplotlib", "scipy")
        from onefile_rl.report import report

        report(args.folders, args.out or args.folders[0] / "report")
    else:
        as_onnx = args.format == "onnx" if args.format else not (args.out and args.out.suffix == ".pt2")
        if as_onnx:
            require_extra("onnx", "onnx", "onnxscript", "onnxruntime")
        from onefile_rl.export import export

        export(args.folder, as_onnx, args.out, args.best, args.script)
    return 0


def main() -> None:
    try:
        sys.exit(run(sys.argv[1:]))
    except (UserError, PermissionError, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

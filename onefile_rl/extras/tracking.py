"""--track: mirroring the curves to Weights & Biases. Once a run is under way, no error of W&B's stops it."""

import contextlib
import json
import os
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from onefile_rl.errors import UserError
from onefile_rl.extras.console import warn
from onefile_rl.runs.protocol import JsonObject, Run


def require_wandb() -> None:
    if not find_spec("wandb"):
        raise UserError("--track needs Weights & Biases: pip install wandb")


class Tracker:
    """W&B cannot drop points. So after a crash, those that were sent already are not sent again."""

    def __init__(self, run: Run, flags: JsonObject) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        args, folder = run.args, run.folder
        (folder / "wandb").mkdir(exist_ok=True)
        for name in "WANDB_CACHE_DIR", "WANDB_DATA_DIR":
            os.environ.setdefault(name, str(folder / "wandb"))
        self.record = folder / "wandb" / "sent.json"
        self.sent: dict[str, int] = json.loads(self.record.read_text()) if self.record.exists() else {}
        self.sent_before = dict(self.sent)  # The last step of each curve.
        try:
            self.run: Any = wandb.init(
                project=args.wandb_project_name,
                entity=args.wandb_entity,
                name=folder.name,
                dir=folder,
                config=flags,
                id=run.config["wandb_id"],
                resume="allow" if args.resume else None,
            )
        except wandb.Error as error:
            advice = "Run `wandb login` or set WANDB_MODE=offline, then resume"
            raise UserError(f"--track: {error}. {advice}") from error
        with self.giving_up_on_errors():
            self.run.define_metric("*", step_metric="global_step")

    @contextlib.contextmanager
    def giving_up_on_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            warn(f"--track failed ({type(error).__name__}: {error}), so the curves go to TensorBoard alone")

    def log(self, values: dict[str, float], step: int) -> None:
        new = {tag: value for tag, value in values.items() if step > self.sent_before.get(tag, -1)}
        if new and self.run:
            with self.giving_up_on_errors():
                self.run.log(new | {"global_step": step})
                self.sent |= dict.fromkeys(new, step)
                partial = self.record.with_suffix(".partial")
                partial.write_text(json.dumps(self.sent))
                partial.replace(self.record)

    def __enter__(self) -> Tracker:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A run that was asked to stop has not failed. W&B's own __exit__ would say so, with a traceback."""
        if self.run:
            with self.giving_up_on_errors():
                self.run.finish(exit_code=0 if kind in (None, SystemExit, KeyboardInterrupt) else 1)

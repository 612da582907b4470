"""Filming a policy: for --capture-video, and for `onefile-rl play --video`."""

import contextlib
import itertools
import math
import os
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onefile_rl.errors import UserError
from onefile_rl.extras.console import say
from onefile_rl.extras.trial import open_env, seeded
from onefile_rl.runs.protocol import Env, Flags, Policy, Run, Script

SMALL = (320, 240)
FRAME_CAP = 500  # Of the clips in a run's folder.


def choose_renderer() -> None:
    """With no display, MuJoCo must be told its backend before it is imported. So try each in a process of its own."""
    if sys.platform == "linux" and not {"MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        for backend in "egl", "osmesa":
            trial = [sys.executable, "-c", "import mujoco; mujoco.GLContext(8, 8).make_current()"]
            if subprocess.run(trial, env=os.environ | {"MUJOCO_GL": backend}, capture_output=True).returncode == 0:
                os.environ["MUJOCO_GL"] = backend
                return


def aim_camera(task: Any, args: Flags, size: tuple[int, int]) -> None:
    """Set the size of a gymnasium MuJoCo task's frames, and have its camera follow the robot."""
    task.mujoco_renderer.width, task.mujoco_renderer.height = size
    task.model.vis.global_.offwidth, task.model.vis.global_.offheight = size
    if size == SMALL:  # Plain frames are ten times as fast in software.
        task.model.light_castshadow[:] = task.model.mat_reflectance[:] = task.model.vis.quality.offsamples = 0
    cameras = [task.model.camera(index).name for index in range(task.model.ncam)]
    if "track" in cameras and not {"camera_id", "camera_name"} & args.env_kwargs.keys():
        task.mujoco_renderer.camera_id = cameras.index("track")  # gymnasium's default stands still.


@contextlib.contextmanager
def camera(script: Script, args: Flags, size: tuple[int, int] = SMALL) -> Iterator[Env]:
    """An evaluation env that is ready to film."""
    choose_renderer()
    with seeded(args.seed), contextlib.ExitStack() as cleanup:
        open_env(script, args, **args.eval_env_kwargs).task.close()  # A fault of the task is not one of filming.
        try:
            env = script.env(args, 0, **args.eval_env_kwargs | {"render_mode": "rgb_array"})
            task = cleanup.enter_context(env.task).unwrapped
            if hasattr(task, "mujoco_renderer"):
                aim_camera(task, args, size)
            env.reset(0)
            with warnings.catch_warnings(action="ignore"):
                np.asarray(env.task.render(), np.uint8)
        except Exception as error:
            advice = "it needs render_mode rgb_array and, with no display, OSMesa (apt install libosmesa6) or EGL"
            raise UserError(f"cannot film {args.env_id} ({error}): {advice}") from error
        yield env


def require_camera(script: Script, args: Flags) -> None:
    with camera(script, args):
        pass


def film(
    script: Script, policy: Policy, args: Flags, path: Path, size: tuple[int, int], seconds: float | None = None
) -> None:
    """Write one episode, or its first seconds, as a GIF or an MP4 that plays in real time."""
    import imageio.v2 as imageio
    from PIL import Image, ImageOps

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{os.getpid()}{path.suffix}")
    with camera(script, args, size) as env:
        steps_per_second = env.task.metadata.get("render_fps") or 25
        stride = math.ceil(steps_per_second / (25 if path.suffix == ".gif" else 60))
        steps = math.ceil(seconds * steps_per_second) if seconds else FRAME_CAP * stride
        fps = steps_per_second / stride
        as_gif: dict[str, Any] = {"duration": 1000 / fps, "loop": 0}
        options = as_gif if path.suffix == ".gif" else {"fps": fps, "macro_block_size": 2}
        try:
            with imageio.get_writer(partial, **options) as writer:
                for _ in itertools.islice(script.play(policy, [env], 0, args.sampled), 0, steps, stride):
                    frame = Image.fromarray(np.asarray(env.task.render(), np.uint8))
                    writer.append_data(np.asarray(ImageOps.pad(frame, size)))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def film_into_run(script: Script, policy: Policy, args: Flags, folder: Path, step: int) -> None:
    path = folder / "videos" / (f"step-{step}-sampled.gif" if args.sampled else f"step-{step}.gif")
    film(script, policy, args, path, SMALL)
    say(f"video: {path}")


class Filmer:
    """Films during training in another process, so that training neither waits nor changes."""

    def __init__(self, script: Script, run: Run, home: Path) -> None:
        self.script, self.run, self.home = script, run, home
        self.process: subprocess.Popen[bytes] | None = None

    def film_in_background(self) -> None:
        is_busy = self.process and self.process.poll() is None
        if is_busy or self.run.envs.global_step >= self.run.args.budget or not self.script.source:
            return
        self.script.write_run_file(self.run.folder / "policy.pt", self.run.policy_record())
        flags = [f"--evaluate={self.run.folder}", "--capture-video", "--eval-episodes=1"]
        command = [sys.executable, str(self.script.path), *flags, "--wrappers", *self.run.args.wrappers]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=self.home, process_group=0)

    def film_now(self) -> None:
        if self.process:
            self.process.wait()
        policy = self.script.rebuild_policy(self.run.policy_record(), self.run.args)
        film_into_run(self.script, policy, self.run.args, self.run.folder, self.run.envs.global_step)

    def close(self) -> None:
        if self.process:
            self.process.terminate()
            self.process.wait()

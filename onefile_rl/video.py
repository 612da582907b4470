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
import torch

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


def evaluation_env(script: Any, args: Any, **kwargs: Any) -> Any:
    return script.Env(args, stream=0, **getattr(args, "eval_env_kwargs", {}) | kwargs)


def aim_camera(task: Any, args: Any, size: tuple[int, int]) -> None:
    """Set the size of a gymnasium MuJoCo task's frames, and have its camera follow the robot."""
    task.mujoco_renderer.width, task.mujoco_renderer.height = size
    task.model.vis.global_.offwidth, task.model.vis.global_.offheight = size
    if size == SMALL:  # Plain frames are ten times as fast in software.
        task.model.light_castshadow[:] = task.model.mat_reflectance[:] = task.model.vis.quality.offsamples = 0
    cameras = [task.model.camera(index).name for index in range(task.model.ncam)]
    if "track" in cameras and not {"camera_id", "camera_name"} & args.env_kwargs.keys():
        task.mujoco_renderer.camera_id = cameras.index("track")  # gymnasium's default stands still.


@contextlib.contextmanager
def camera(script: Any, args: Any, size: tuple[int, int] = SMALL) -> Iterator[Any]:
    """The first evaluation episode, ready to film."""
    choose_renderer()
    with script.seeded(args.seed ^ 0x5EED5EED), contextlib.ExitStack() as cleanup:
        with contextlib.closing(evaluation_env(script, args).env):  # A fault of the task itself is not one of filming.
            pass
        try:
            env = evaluation_env(script, args, render_mode="rgb_array")
            task = cleanup.enter_context(env.env).unwrapped
            if hasattr(task, "mujoco_renderer"):
                aim_camera(task, args, size)
            env.reset(episode=0)
            with warnings.catch_warnings(action="ignore"):
                np.asarray(env.env.render(), np.uint8)
        except Exception as error:
            advice = "it needs render_mode rgb_array and, with no display, OSMesa (apt install libosmesa6) or EGL"
            raise script.UserError(f"cannot film {args.env_id} ({error}): {advice}") from error
        yield env


def require_camera(script: Any, args: Any) -> None:
    with camera(script, args):
        pass


def play_episode(policy: torch.nn.Module, env: Any, sampled: bool = False) -> Iterator[None]:
    """Play the env's episode to its end, pausing before each step."""
    while not env.ended:
        yield
        with torch.no_grad():
            env.step(policy(torch.from_numpy(env.obs[None]), sampled)[0].numpy())


def film(
    script: Any, policy: torch.nn.Module, args: Any, path: Path, size: tuple[int, int], seconds: float | None = None
) -> None:
    """Write one episode, or its first seconds, as a GIF or an MP4 that plays in real time."""
    import imageio.v2 as imageio
    from PIL import Image, ImageOps

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{os.getpid()}{path.suffix}")
    with camera(script, args, size) as env:
        steps_per_second = env.env.metadata.get("render_fps") or 25
        stride = math.ceil(steps_per_second / (25 if path.suffix == ".gif" else 60))
        steps = math.ceil(seconds * steps_per_second) if seconds else FRAME_CAP * stride
        fps = steps_per_second / stride
        as_gif: dict[str, Any] = {"duration": 1000 / fps, "loop": 0}
        options = as_gif if path.suffix == ".gif" else {"fps": fps, "macro_block_size": 2}
        try:
            with imageio.get_writer(partial, **options) as writer:
                for _ in itertools.islice(play_episode(policy, env, args.sampled), 0, steps, stride):
                    frame = Image.fromarray(np.asarray(env.env.render(), np.uint8))
                    writer.append_data(np.asarray(ImageOps.pad(frame, size)))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def film_into_run(script: Any, policy: torch.nn.Module, args: Any, folder: Path, step: int) -> None:
    path = folder / "videos" / (f"step-{step}-sampled.gif" if args.sampled else f"step-{step}.gif")
    film(script, policy, args, path, SMALL)
    script.say(f"video: {path}")


class Filmer:
    """Films during training in another process, so that training neither waits nor changes."""

    def __init__(self, script: Any, run: Any) -> None:
        self.script, self.args, self.folder = script, run.args, run.folder
        self.process: subprocess.Popen[bytes] | None = None

    def film_in_background(self, record: dict[str, Any]) -> None:
        if self.process and self.process.poll() is None:
            return
        self.script.write_run_file(self.folder / "policy.pt", record)
        flags = [f"--evaluate={self.folder}", "--capture-video", "--eval-episodes=1"]
        command = [sys.executable, self.script.__file__, *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, process_group=0)

    def film_now(self, policy: torch.nn.Module, step: int) -> None:
        if self.process:
            self.process.wait()
        film_into_run(self.script, policy, self.args, self.folder, step)

    def __enter__(self) -> "Filmer":
        return self

    def __exit__(self, *_: object) -> None:
        if self.process:
            self.process.terminate()
            self.process.wait()

"""`onefile-rl play`: watching a policy live, or filming it."""

import contextlib
import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onefile_rl.commands.describe import control_period
from onefile_rl.commands.saved import saved_args, saved_policy
from onefile_rl.errors import UserError, require_extra
from onefile_rl.extras.trial import open_env
from onefile_rl.extras.video import choose_renderer, film
from onefile_rl.runs.protocol import Flags, Policy, Script
from onefile_rl.runs.scripts import script_of_run

NO_DISPLAY = "there is no display to open a window on: write a file with --video FILE.mp4, or FILE.gif"


def play(
    folder: Path,
    best: bool,
    named_script: Path | None,
    video: Path | None,
    size: tuple[int, int],
    seconds: float | None,
) -> None:
    if video and video.suffix not in (".mp4", ".gif"):
        raise UserError(f"--video {video} must end in .mp4 or .gif")
    if not all(16 <= side <= 4096 for side in size):
        raise UserError("--size takes a width and a height from 16 to 4096")
    if seconds is not None and not 0 < seconds < math.inf:
        raise UserError("--seconds must be more than 0")
    if video and video.suffix == ".mp4":
        require_extra("video", "imageio_ffmpeg")
    if not video and sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise UserError(NO_DISPLAY)
    if video:
        choose_renderer()  # Before the task's module can import MuJoCo.
    with script_of_run(folder, named_script) as script:
        policy, _ = saved_policy(script, folder, best)
        args = saved_args(script, folder)
        if video:
            film(script, policy, args, video.absolute(), size, seconds or 60)
            print(f"wrote {video}")
        else:
            watch(script, policy, args, seconds or math.inf)


def watch(script: Script, policy: Policy, args: Flags, seconds: float) -> None:
    """Play episode after episode at the task's own pace, until the window is closed."""
    env = open_env(script, args, **args.eval_env_kwargs)
    with env.task, open_viewer(env.task.unwrapped) as viewer:
        period = control_period(env.task.env) or 1 / (env.task.metadata.get("render_fps") or 25)
        next_frame = time.monotonic()
        deadline = next_frame + seconds
        for episode in itertools.count():
            for _ in script.play(policy, [env], episode):
                if not viewer.is_running() or time.monotonic() > deadline:
                    return
                viewer.sync()
                next_frame = max(next_frame + period, time.monotonic() - 0.1)  # Catch up on short delays only.
                time.sleep(max(0, next_frame - time.monotonic()))
            print(
                f"episode {episode + 1}: return {env.episode.total_reward:.2f} in {env.episode.length} steps",
                flush=True,
            )


@contextlib.contextmanager
def open_viewer(task: Any) -> Iterator[Any]:
    import glfw
    import mujoco
    import mujoco.viewer

    model, data = getattr(task, "model", None), getattr(task, "data", None)
    if not isinstance(model, mujoco.MjModel) or not isinstance(data, mujoco.MjData):
        raise UserError("the viewer needs a task with MuJoCo's `model` and `data`: write a file with --video FILE.mp4")
    if not glfw.init():
        raise UserError(NO_DISPLAY)
    other_threads = set(threading.enumerate())
    try:
        viewer = mujoco.viewer.launch_passive(model, data, show_left_ui=False, show_right_ui=False)
    except RuntimeError as error:
        raise UserError(f"cannot open the viewer ({error}): on macOS run `mjpython -m onefile_rl play`") from error
    if model.nbody > 1:
        viewer.cam.type, viewer.cam.trackbodyid = mujoco.mjtCamera.mjCAMERA_TRACKING, 1
    try:
        yield viewer
    finally:
        viewer.close()
        for thread in set(threading.enumerate()) - other_threads:
            thread.join(30)  # A viewer that is still drawing when Python exits would crash it.

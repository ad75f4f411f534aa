"""Running tasks on this machine."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from largebatch.errors import UserError
from largebatch.process import CPU_ENVIRONMENT
from largebatch.profile import Profile
from largebatch.task import Task

POLL_S = 0.25
WATCHING_SHARE = 0.01  # of a core, however large the grid


def _ignore_ctrl_c() -> None:
    """Until the pool has imported torch and set its handlers. Meanwhile its caller ends it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def run_locally(tasks: list[Task], profile: Profile, tick: Callable[[], None]) -> None:
    """Returns when every task has ended, calling `tick` meanwhile. Ctrl-C saves the runs first."""
    slots = profile.gpus_per_node or max(
        1, profile.cpus_per_node // max(task.placement.cores_per_rank for task in tasks)
    )
    command = [
        sys.executable,
        "-P",
        "-m",
        "largebatch.launch.local_pool",
        str(os.getpid()),
        str(slots),
        str(profile.runs_per_gpu),
    ]
    environment = ({} if profile.gpus_per_node else CPU_ENVIRONMENT) | dict(os.environ)
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, text=True, env=environment, preexec_fn=_ignore_ctrl_c
    ) as pool:
        assert pool.stdin
        try:
            json.dump([task.to_json() for task in tasks], pool.stdin)
            pool.stdin.close()
            while pool.poll() is None:
                started = time.process_time()
                tick()
                with suppress(subprocess.TimeoutExpired):
                    pool.wait(max(POLL_S, (time.process_time() - started) / WATCHING_SHARE))
        except KeyboardInterrupt:
            pool.terminate()
            pool.wait()
            raise
    if pool.returncode:
        raise UserError(f"the process that starts local runs ended with status {pool.returncode}")

"""Taking part in a launch that the user made, with srun or torchrun."""

from largebatch.errors import UserError
from largebatch.launch import failures
from largebatch.launch.plan import Plan
from largebatch.launch.seat import Seat
from largebatch.launch.status import RunStatus, statuses
from largebatch.launch.submit import Guards, accepted
from largebatch.launch.watchdog import BUSY
from largebatch.launch.worker import run_rank


def run_in_seat(plan: Plan, guards: Guards, seat: Seat) -> list[RunStatus]:
    """Every rank runs the same checks, and the first to get there sets up the run's folder."""
    with accepted(plan, guards) as (tasks, _):
        pass
    if not tasks and not (task := plan.runs[0].task).settled:
        raise UserError(f"run {task.run.id} already has a job in the queue. Wait for it, or cancel it.")
    if tasks and (status := run_rank(tasks[0], seat)):
        run = tasks[0].run
        raise UserError(
            f"run {run.id} is being trained by another process"
            if status == BUSY
            else f"run {run.id}: {failures.first_cause(run)}"
        )
    return statuses(plan) if seat.rank == 0 else []

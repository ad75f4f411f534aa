"""Which local runs may go at the same time."""

from pathlib import Path

from support import make_spec

from largebatch.launch.slots import Slots
from largebatch.placement import Placement
from largebatch.store import Run
from largebatch.task import Task


def task(ranks=1, **changes):
    return Task(make_spec(**changes), Run(Path("unused")), Path(), Placement("cuda", ranks=ranks))


def start(slots, each):
    slots.take(each, chosen := slots.for_task(each))
    return chosen


def test_small_runs_spread_over_the_gpus_before_they_share_one():
    slots = Slots(2, small_runs_each=2)
    assert [start(slots, task()) for _ in range(5)] == [[0], [1], [0], [1], []]


def test_a_large_run_has_its_gpus_to_itself_and_a_timing_the_machine():
    slots, small, large = Slots(3, small_runs_each=4), task(), task(model="resnet-50", image_size=224)
    assert [start(slots, each) for each in (small, large, task(2), task(timing={}))] == [[0], [1], [], []]
    slots.give_back(small, [0])
    assert (slots.for_task(task(2)), slots.for_task(task(timing={}))) == ([0, 2], [])
    slots.give_back(large, [1])
    assert (start(slots, task(timing={})), start(slots, small)) == ([0, 1, 2], [])

"""Scoring a detector's final weights on a pack."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path

from largebatch.data.decoded import require_fit
from largebatch.data.header import read_header
from largebatch.data.scenes import Scenes
from largebatch.errors import UserError
from largebatch.files import write_text
from largebatch.measure.evaluate import Subject, on_this_machine
from largebatch.models.probe import traits_of
from largebatch.sync.world import World
from largebatch.train.average_precision import as_result
from largebatch.train.compute import choose
from largebatch.train.detection import Detection


def evaluate(
    subject: Subject, split: str, predictions: Path | None, progress: Callable[[int, int], None]
) -> dict[str, float]:
    """The columns that a run logs. `predictions` gets all that was found, in COCO's results format."""
    spec, header = subject.spec, read_header(subject.pack)
    require_fit(subject.pack, spec.transform)
    assert header.objects
    if header.classes != subject.classes:
        raise UserError(f"{subject.pack} must have the run's classes, in the same order")
    if header.objects.masks != any("mask_head" in name for name in subject.weights):
        raise UserError(f"of {subject.pack} and the run's own data, one has masks and the other has none")
    placement, device = on_this_machine(spec)
    compute = choose(spec, placement, traits_of(spec, header), World(device=device), steps=0)
    objective = Detection(spec, subject.pack, compute, device).eval()
    objective.network.load_state_dict(subject.weights)
    scenes, done = Scenes(subject.pack, split, subject.limit(split)), itertools.count()
    batches = objective.single_images(scenes, range(len(scenes)))
    found = list(objective.find_all(batches, lambda: progress(next(done), len(scenes))))
    if predictions:
        results = [
            {"image_id": json.loads(image["id"]), "category_id": header.objects.category_ids[each["label"]]}
            | as_result(each, score, image)
            for image, own in zip(map(scenes.annotated, range(len(scenes))), found, strict=True)
            for each, score in own
        ]
        write_text(predictions, json.dumps(results))
    return objective.score(scenes, found)

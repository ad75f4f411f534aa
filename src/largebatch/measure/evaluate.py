"""Scoring a run's final weights, or anyone's, on a pack."""

import contextlib
import csv
import io
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from largebatch.catalogue import NETWORKS
from largebatch.data.decoded import best_pack, require_fit
from largebatch.data.header import read_header, require_training_images
from largebatch.data.loader import Canvases, Loader, evaluation_orders
from largebatch.data.pack import Split, source_names
from largebatch.errors import UserError
from largebatch.files import csv_text, write_text
from largebatch.models.probe import traits_of
from largebatch.models.state import misfits, read_weights, some_of
from largebatch.pins.frozen import FrozenCopy
from largebatch.placement import Placement
from largebatch.profile import usable_cores
from largebatch.runfile import load_run_folder, missing_data
from largebatch.spec import RunSpec
from largebatch.store import Run
from largebatch.sync.world import World
from largebatch.train.checkpoint import final_weights
from largebatch.train.classification import Classification
from largebatch.train.compute import choose, tune_process

GROUP = 16  # the fewest images in a forward pass


@dataclass(frozen=True)
class Subject:
    """Weights, what they mean, and the images to try them on."""

    spec: RunSpec
    weights: Mapping[str, Tensor]
    pack: Path
    classes: list[str] | None = None  # of the outputs, in order; None if nothing says
    training_pack: Path | None = None  # for its mean image
    shorter_edge: int | None = None
    own_data: bool = False  # then the run's limits on the number of images hold
    model_copy: FrozenCopy | None = None  # a run's copy of the user's model, and of the files that it reads

    def limit(self, split: str) -> int | None:
        return {"train": self.spec.train_images, "val": self.spec.val_images}[split] if self.own_data else None


@dataclass(frozen=True)
class Score:
    count: int
    loss: float
    top1_error: float  # in percent
    top5_error: float
    predictions: list[tuple[str, str, str, float]]  # image, its class, the likeliest class, that one's probability

    def write_predictions(self, path: Path) -> None:
        text = io.StringIO()
        rows = [(*map(csv_text, names), f"{chance:.6g}") for *names, chance in self.predictions]
        csv.writer(text, lineterminator="\n").writerows([("image", "class", "predicted", "probability"), *rows])
        write_text(path, text.getvalue())


def of_run(run: Run, pack: Path | None, packs: Mapping[str, Path], classes: Path | None) -> Subject:
    """Without `pack`, the run's own data."""
    request, fingerprint = load_run_folder(run, packs), run.data().fingerprint
    spec, candidates = request.spec, [pack, request.pack, run.pack_link]
    own = next(
        (each for each in candidates if each and each.exists() and read_header(each).fingerprint == fingerprint), None
    )
    if not (pack := pack or own):
        if request.pack:
            raise UserError(f"{request.pack} is not the data of run {run.id}. To score that, name it as PACK.")
        raise UserError(missing_data(spec.data, packs))
    if own is None and spec.transform.mean is None:
        raise UserError(f"run {run.id} needs the mean image of its own data. Pass --data {spec.data}=PACK.")
    if own is None and classes is None:
        raise UserError(
            f"{pack} is not the data of run {run.id}, so their classes must be matched by name. Pass the run's own "
            f"pack with --data {spec.data}=PACK, or its classes with --classes FILE."
        )
    copy = FrozenCopy.of_run(run) if spec.own_model else None
    if copy:
        copy.require_unchanged()
    names = read_classes(classes, pack) if classes else read_header(own or pack).classes
    return Subject(spec, final_weights(run), pack, names, own, own_data=own == pack, model_copy=copy)


def of_file(
    path: Path, pack: Path, settings: Mapping[str, Any], shorter_edge: int | None, classes: Path | None
) -> Subject:
    """`settings` are fields of a run's spec. The transform's defaults are ImageNet's."""
    unused = {"batch": GROUP, "epochs": 1, "optimizer": {"lr": 1}}
    if (network := NETWORKS.get(settings["model"])) and network.backbones:
        raise UserError("a detector is scored from its run: largebatch evaluate RUN [PACK]")
    spec = RunSpec.parse({"data": "imagenet", "precision": "float32", **unused, **settings})
    if shorter_edge is not None and shorter_edge < spec.transform.image_size:
        raise UserError(f"--resize {shorter_edge} must be at least the image size, {spec.transform.image_size}")
    names = read_classes(classes, pack) if classes else None
    return Subject(spec, read_weights(path), pack, names, shorter_edge=shorter_edge)


def read_classes(path: Path, pack: Path) -> list[str]:
    """A name a line. As in ImageNet's synset files, words that the pack does not use may follow it."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    names = [line.strip() for line in text.splitlines() if line.strip()]
    if not names:
        raise UserError(f"{path} is empty, and should name the class of each output")
    if set(names).isdisjoint(read_header(pack).classes):
        names = [name.split()[0] for name in names]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"{path} names {repeated[0]!r} more than once")
    return names


def _load_into(network: nn.Module, subject: Subject, classes: list[str]) -> None:
    wanted, given = network.state_dict(), subject.weights
    problems = misfits(wanted, given)
    heads = [
        name
        for name, each in given.items()
        if name in wanted and each.dim() and each.shape != wanted[name].shape == (len(classes), *each.shape[1:])
    ]
    if heads and len(heads) == len(problems):
        source = "the list has" if subject.classes else f"{subject.pack} has"
        raise UserError(
            f"the weights have {len(given[heads[0]]):,} outputs, and {source} {len(classes):,} classes. Pass "
            "--classes FILE, with the class of each output on a line (for ImageNet, the 1,000 sorted WordNet ids)."
        )
    if problems:
        raise UserError(f"the weights do not fit {subject.spec.model}: {some_of(problems)}")
    network.load_state_dict(given, strict=False)


def _outputs_of(split: Split, classes: Sequence[str], pack: Path) -> Tensor:
    """For each of the pack's labels, the output with that name."""
    output = {name: number for number, name in enumerate(classes)}
    names = split.header.classes
    if unknown := [names[label] for label in np.unique(split.labels) if names[label] not in output]:
        raise UserError(f"{len(unknown)} classes of {pack} are none of the model's, such as {', '.join(unknown[:5])}")
    return torch.tensor([output.get(name, -1) for name in names])


def _name_of(output: int, classes: Sequence[str]) -> str:
    return classes[output] if output < len(classes) else f"spare output {output}"


def on_this_machine(spec: RunSpec) -> tuple[Placement, torch.device]:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    placement = Placement("cuda" if device.type == "cuda" else "cpu", cores_per_rank=usable_cores(), compile=False)
    tune_process(spec, placement, device)
    return placement, device


def evaluate(
    subject: Subject, split_name: str = "val", progress: Callable[[int, int], None] = lambda done, total: None
) -> Score:
    """On the first GPU if there is one, in the run's precision. `progress` gets images done and in all."""
    if split_name == "train":
        require_training_images(subject.pack)
    if subject.spec.transform.mean is None:  # the mean image is the training split's
        require_training_images(subject.training_pack or subject.pack)
    group = min(subject.spec.group, GROUP)  # training's groups may be too large for this device
    spec = subject.spec.replace(batch=group * GROUP, ghost_batch=group, dense_batch=None)
    split = Split(best_pack(subject.pack, spec.transform), split_name, subject.limit(split_name))
    require_fit(subject.pack, spec.transform)
    classes = subject.classes or split.header.classes
    placement, device = on_this_machine(spec)
    outputs = _outputs_of(split, classes, subject.pack).to(device)

    folders = subject.model_copy.module_folders if subject.model_copy else (Path.cwd(),)
    if spec.own_model:
        sys.path[:0] = map(str, folders)
    with contextlib.chdir(folders[-1]):
        traits = traits_of(spec, replace(split.header, classes=classes))
        compute = choose(spec, placement, traits, World(device=device), steps=0)
        pack = subject.training_pack or subject.pack
        objective = Classification(spec, pack, len(classes), traits.form, compute, device).eval()
    _load_into(objective.network, subject, classes)  # after the change of type, so that float64 weights stay exact

    if spec.data_set.scored_on_val_classes and subject.own_data and split_name == "val":
        objective.score_only(torch.tensor(Split(subject.pack, "val").labels, device=device), len(classes))

    best = []
    orders = evaluation_orders(range(len(split)), compute.micro_batch)
    canvases = Canvases(split, spec.transform, subject.shorter_edge)
    totals, done = torch.zeros(4, dtype=torch.float64, device=device), 0
    for batch in Loader(canvases, lambda: orders, device, False, compute.loader_workers, may_hold=False):
        logits = objective.predict(batch.canvases)
        totals += objective.score(logits, outputs[batch.labels])
        best.append(logits.double().softmax(1).max(1))
        progress(done := done + len(batch.labels), len(split))
    count, loss, top1, top5 = totals.tolist()
    chances, predicted = (torch.cat(column).tolist() for column in zip(*best, strict=True))
    names = list(source_names(subject.pack, split_name))
    predictions = [
        (
            names[at * len(names) // len(split)],
            split.header.classes[label],
            _name_of(predicted[at], classes),
            chances[at],
        )
        for at, label in enumerate(split.labels.tolist())
    ]
    return Score(round(count), loss / count, 100 * top1 / count, 100 * top5 / count, predictions)

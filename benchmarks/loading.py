"""Time the loader beside torchvision's, and beside timm's and DALI's if they are installed."""

import argparse
import importlib.util
import itertools
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from photos import class_folders

from largebatch.cli.display import columns
from largebatch.data import images
from largebatch.data.header import SPLITS
from largebatch.data.pack import Entry, Split, write_pack
from largebatch.data.prepare import prepare
from largebatch.measure import loading
from largebatch.measure.loading import BATCH, OURS, STOCK
from largebatch.spec import RunSpec
from largebatch.train.attempt import device_name


def timm_pipeline(split: Split, spec: RunSpec) -> Iterator[object]:
    """timm's uint8 path, which leaves normalising to the GPU, without its colour jitter."""
    from timm.data import create_transform
    from timm.data.loader import fast_collate

    transform = create_transform(
        224, is_training=True, use_prefetcher=True, color_jitter=None, interpolation=spec.interpolation
    )
    return loading.pillow_pipeline(split, transform, fast_collate)


def dali_pipeline(folder: Path, spec: RunSpec) -> Iterator[object]:
    """The CPU stages of DALI's ResNet-50 example. Flipping and normalising are left to the GPU."""
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=1, device_id=None, seed=0)
    def graph() -> tuple[object, object]:
        files, labels = fn.readers.file(file_root=str(folder), random_shuffle=True, initial_fill=BATCH)
        crops = fn.decoders.image_random_crop(files, random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3])
        interpolation = types.INTERP_CUBIC if spec.interpolation == "bicubic" else types.INTERP_LINEAR
        return fn.resize(crops, size=[224, 224], interp_type=interpolation, antialias=True), labels

    pipeline = graph()
    pipeline.build()
    return (pipeline.run() for _ in itertools.count())


def installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def decoded_copy(pack: Path, copy: Path) -> Split:
    def entries(name: str) -> Iterator[Entry]:
        split = Split(pack, name)
        for index, label in enumerate(split.labels.tolist()):
            canvas = images.caffe_canvas(split.image(index).convert("RGB"))
            yield Entry.of(str(index), label, canvas.tobytes(), canvas, name)

    write_pack(copy, Split(pack, "val").header.classes, {name: entries(name) for name in SPLITS}, decoded=True)
    return Split(copy, "train")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder with JPEGs below it; without one, synthetic JPEGs")
    parser.add_argument("--count", type=int, default=6 * BATCH, help="images per pipeline and round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        described = class_folders(arguments.images, folder / "source", arguments.count)
        print(f"{described}; {device_name(torch.device('cpu'))}; {images.DECODER}")
        prepare(folder / "source", folder / "pack")
        split = Split(folder / "pack", "train")
        comparisons = {}
        for interpolation in ("bilinear", "bicubic"):
            spec = loading.recipe("resized-crop", interpolation)
            pipelines = {OURS: partial(loading.ours, split, spec), STOCK: partial(loading.stock, split, spec)}
            if installed("timm"):
                pipelines["timm"] = partial(timm_pipeline, split, spec)
            if installed("nvidia.dali"):
                pipelines["DALI"] = partial(dali_pipeline, folder / "source" / "train", spec)
            comparisons[f"resized-crop, {interpolation}"] = pipelines
        spec = loading.recipe("fixed-crop", "bilinear")
        comparisons["fixed-crop, decoded pack"] = {
            OURS: partial(loading.ours, decoded_copy(folder / "pack", folder / "decoded"), spec),
            STOCK: partial(loading.stock, split, spec),
        }
        lines = [("transform", "pipeline", "images per CPU-second", "range", "largebatch is")]
        for title, pipelines in comparisons.items():
            rates = loading.compare(pipelines, arguments.count, arguments.rounds)
            for pipeline, rate in rates.items():
                spread = f"{min(rate.rounds):,.0f}-{max(rate.rounds):,.0f}"
                ratio = "" if pipeline == OURS else f"{rates[OURS].median / rate.median:.2f}x"
                lines.append((title, pipeline, f"{rate.median:,.0f}", spread, ratio))
        print(columns(lines))


if __name__ == "__main__":
    main()

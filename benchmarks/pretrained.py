"""Compare `largebatch evaluate` with timm's own pipeline, on a pretrained ResNet. Needs timm and the network."""

import argparse
import tempfile
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from timm.data import ImageNetInfo, create_transform, resolve_data_config

from largebatch.data.prepare import prepare
from largebatch.measure import evaluate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="ImageNet images, in folders named by WordNet id")
    parser.add_argument("--weights", default="resnet50.a1_in1k", help="one of timm's that has torchvision's layout")
    arguments = parser.parse_args()
    network, wordnet_ids = timm.create_model(arguments.weights, pretrained=True).eval(), ImageNetInfo().label_names()
    config = resolve_data_config(model=network)
    transform, side = create_transform(**config), config["input_size"][-1]
    paths = sorted(arguments.images.resolve().glob("*/*"))
    with torch.no_grad():
        theirs = [wordnet_ids[network(transform(Image.open(path).convert("RGB"))[None]).argmax()] for path in paths]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path in paths:
            link = folder / "source" / "val" / path.parent.name / path.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
        prepare(folder / "source", folder / "pack")
        (folder / "classes.txt").write_text("\n".join(wordnet_ids))
        settings = {"model": arguments.weights.partition(".")[0], "image_size": side}
        settings |= {key: config[key] for key in ("interpolation", "mean", "std")}
        weights = Path(hf_hub_download(f"timm/{arguments.weights}", "model.safetensors"))
        resize = int(side / config["crop_pct"])
        score = evaluate.evaluate(evaluate.of_file(weights, folder / "pack", settings, resize, folder / "classes.txt"))
    agreed = sum(ours == other for (*_, ours, _), other in zip(score.predictions, theirs, strict=True))
    errors = sum(path.parent.name != other for path, other in zip(paths, theirs, strict=True))
    print(f"{agreed} of {len(paths)} predictions agree")
    print(f"top-1 error: largebatch {score.top1_error:.2f}%, timm {100 * errors / len(paths):.2f}%")


if __name__ == "__main__":
    main()

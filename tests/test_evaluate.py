"""Scoring runs and outside weights, and exporting a run's."""

import shutil

import pytest
import torch
from PIL import Image
from support import cli, make_spec, only_run, run_file, weights
from torchvision import models, transforms

from largebatch.catalogue import IMAGENET_MEAN, IMAGENET_STD
from largebatch.cli import main
from largebatch.data.decoded import decoded_path
from largebatch.data.prepare import prepare
from largebatch.errors import UserError
from largebatch.measure import evaluate
from largebatch.measure.weights import how_to_load, write_weights
from largebatch.models.build import Form, build_model
from largebatch.models.state import read_weights
from largebatch.store import read_rows

CLASSES = [f"class{number}" for number in range(7)]
TINY = ["--model", "resnet-tiny", "--image-size", "16"]


@pytest.fixture(scope="module")
def run(photo_pack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate")
    cli("train", run_file(folder / "run.toml", photo_pack, val_images=20), "--results", folder / "results")
    return only_run(folder / "results")


@pytest.fixture(scope="module")
def subset_pack(photo_folder, tmp_path_factory):
    """Three of the seven classes, so its labels are not the model's outputs."""
    folder = tmp_path_factory.mktemp("subset")
    for split in ("train", "val"):
        for name in CLASSES[2::2]:
            shutil.copytree(photo_folder / split / name, folder / "source" / split / name)
    prepare(folder / "source", folder / "pack")
    return folder / "pack"


@pytest.fixture
def command(capsys):
    """What the command printed, or its error."""

    def call(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, arguments)))
        return ending.value.code or capsys.readouterr().out

    return call


def test_a_run_reproduces_its_logged_score(run, command):
    score, logged = evaluate.evaluate(evaluate.of_run(run, None, {}, None)), read_rows(run.metrics_csv)[-1]
    names = ["val_count", "val_loss", "val_top1_error", "val_top5_error"]
    expected = [float(logged[name]) for name in names]
    assert [score.count, score.loss, score.top1_error, score.top5_error] == pytest.approx(expected, abs=1e-10)
    assert all(f"/{true}/" in image for image, true, *_ in score.predictions)
    printed = command("evaluate", run.id, "--results", run.path.parents[1])
    assert printed.count(f"top-1 error {expected[2]:.2f}%") == 2


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_pack_of_some_classes_is_matched_by_name(suffix, run, photo_pack, subset_pack, command, tmp_path):
    file, table, names = tmp_path / f"weights{suffix}", tmp_path / "predictions.csv", tmp_path / "classes.txt"

    def predictions(*arguments):
        printed = command("evaluate", *arguments, "--predictions", table)
        rows = [(row["class"], row["predicted"]) for row in read_rows(table)]
        assert f"top-1 error {100 * sum(true != best for true, best in rows) / len(rows):.2f}%" in printed
        return rows

    command("weights", run.path, file)
    names.write_text("".join(f"{name} and a description\n" for name in CLASSES))
    expected = [row for row in predictions(file, photo_pack, *TINY) if row[0] in CLASSES[2::2]]
    assert any(true == best for true, best in expected)
    assert predictions(run.path, subset_pack) == expected
    assert predictions(file, subset_pack, *TINY, "--classes", names) == expected
    assert "have 7 outputs" in command("evaluate", file, subset_pack, *TINY)
    names.write_text("\n".join(CLASSES).replace("class4", "other"))
    assert "none of the model's, such as class4" in command("evaluate", file, subset_pack, *TINY, "--classes", names)


def test_a_run_without_its_data_is_not_scored_by_position(run, subset_pack, command, tmp_path):
    moved = shutil.copytree(run.path, tmp_path / run.id, ignore=shutil.ignore_patterns("launch"))
    assert "no pack is known" in command("evaluate", moved)
    assert "matched by name" in command("evaluate", moved, subset_pack)
    assert "is not the data of run" in command("evaluate", moved, "--data", f"pack={subset_pack}")


def test_outside_weights_score_as_in_plain_torchvision(photo_folder, photo_pack, tmp_path):
    torch.manual_seed(0)
    network = models.squeezenet1_1(num_classes=7).eval()
    torch.save({"model": {f"module.{name}": each for name, each in network.state_dict().items()}}, tmp_path / "w.pt")
    resize = transforms.Resize(40, transforms.InterpolationMode.BICUBIC)
    steps = [
        resize,
        transforms.CenterCrop(36),
        transforms.ToTensor(),
        transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
    ]
    paths = sorted(photo_folder.glob("val/*/*"))
    logits = network(torch.stack([transforms.Compose(steps)(Image.open(path)) for path in paths]))
    labels = torch.tensor([CLASSES.index(path.parent.name) for path in paths])
    settings = {"model": "squeezenet1_1", "image_size": 36, "interpolation": "bicubic"}
    score = evaluate.evaluate(evaluate.of_file(tmp_path / "w.pt", photo_pack, settings, 40, None))
    assert score.loss == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), abs=1e-4)
    assert [chance for *_, chance in score.predictions] == pytest.approx(logits.softmax(1).amax(1).tolist(), abs=1e-4)


def test_a_decoded_copy_is_refused_for_other_transforms(run, photo_pack, command, tmp_path):
    pack = shutil.copytree(photo_pack, tmp_path / "pack")
    command("prepare", pack, "--decoded")
    assert "resized for fixed-crop" in command("evaluate", run.path, decoded_path(pack))
    assert "Name the original pack" in command("bench", "loader", decoded_path(pack))


def test_exported_weights_are_the_checkpoints(run, command, tmp_path):
    command("weights", run.path, tmp_path / "w.pt")
    torch.testing.assert_close(torch.load(tmp_path / "w.pt"), dict(weights(run)), atol=0, rtol=0)
    assert "is the run's checkpoint" in command("weights", run.path, run.checkpoints()[0])


@pytest.mark.slow
def test_plain_torchvision_runs_an_exported_resnet_alike(tmp_path):
    spec = make_spec(model="resnet-50", image_size=32, model_args={"zero_gamma": False})
    ours, plain = build_model(spec, 7, Form(3)).network.eval(), models.resnet50(num_classes=7).eval()
    write_weights(ours.state_dict(), tmp_path / "w.pt")
    plain.load_state_dict(torch.load(tmp_path / "w.pt"))
    inputs = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(plain(inputs), ours(inputs), atol=1e-3, rtol=1e-3)


def test_the_changes_that_torchvisions_resnet_needs_are_named():
    spec = make_spec(model="resnet-50")
    assert how_to_load(spec, 7) == "torchvision.models.resnet50(num_classes=7)"
    changed = how_to_load(spec.replace(model_args={"stride": "1x1", "flavor": "caffe"}), 7)
    assert "swap the strides" in changed and "ceil_mode" in changed


def test_files_that_are_no_weights_are_refused(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "module.pt")
    torch.save({"epoch": 3}, tmp_path / "other.pt")
    for name, text in {"text.pt": "hello", "empty.pt": "", "text.safetensors": "hello"}.items():
        (tmp_path / name).write_text(text)
    for path in tmp_path.iterdir():
        with pytest.raises(UserError, match=path.name):
            read_weights(path)


def test_mistakes_are_named(run, photo_pack, command, tmp_path):
    (checkpoint,) = run.checkpoints()
    for arguments, message in [
        (["nowhere"], "no run's folder"),
        ([checkpoint, photo_pack], "--model NAME"),
        ([run.path, "--image-size", "32"], "--image-size is for a file"),
        ([checkpoint, photo_pack, *TINY, "--resize", "8"], "at least the image size"),
        ([checkpoint, photo_pack, *TINY, "--mean", "grey"], "cannot read --mean"),
        ([checkpoint, photo_pack, *TINY, "--model-args", '{"width": 8}'], "do not fit resnet-tiny"),
        ([checkpoint, photo_pack, "--model", "alexnet-tiny", "--image-size", "16"], "conv1.weight is missing"),
    ]:
        assert message in command("evaluate", *arguments)
    assert "should end in" in command("weights", run.path, tmp_path / "w.onnx")

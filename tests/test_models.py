import pytest
import torch
from support import make_spec
from torch import nn

from largebatch import catalogue
from largebatch.data.header import read_header
from largebatch.errors import UserError
from largebatch.models.build import CIFAR_NETWORKS, IMAGENET_NETWORKS, Form, build_model
from largebatch.models.ghost import Ghost
from largebatch.models.probe import probe, traits_of

FASHION = catalogue.DATA_SETS["fashion-sample"].embedded


def imagenet_network(model, **arguments):
    return build_model(make_spec(model=model, model_args=arguments, image_size=None), 1000, Form(3)).network


@pytest.mark.parametrize(
    ("model", "count"),
    [
        # torchvision's documentation, and Caffe's bvlc_alexnet; the BN of train_val2 has no parameters.
        ("resnet-50", 25_557_032),
        ("resnet-101", 44_549_160),
        ("resnet-152", 60_192_808),
        ("alexnet-caffe", 60_965_224),
        ("alexnet-bn", 60_965_224),
    ],
)
def test_parameter_counts(model, count):
    assert sum(each.numel() for each in imagenet_network(model).parameters()) == count
    assert catalogue.NETWORKS[model].parameters == count


@pytest.mark.slow
@pytest.mark.parametrize("model", [name for name, network in catalogue.NETWORKS.items() if not network.backbones])
def test_the_catalogues_sizes_are_the_networks(model):
    size, channels, classes = 96 if "resnet" in model else None, 3, 1000
    if model not in IMAGENET_NETWORKS:
        size, channels, classes = (
            (32, 3, 10) if model in CIFAR_NETWORKS else (1, 360, 1973) if "f2" in model else (28, 1, 10)
        )
    spec = make_spec(model=model, image_size=size)
    traits = probe(spec, classes, Form(channels))
    listed = catalogue.NETWORKS[model].footprint(spec.transform.image_size)
    assert vars(listed) == pytest.approx(vars(traits.footprint), rel=0.15)
    assert traits.form == Form(channels)


def test_goyals_initialisation_and_stride():
    network = imagenet_network("resnet-50")
    block = network.layer3[0]
    assert (block.conv1.stride, block.conv2.stride) == ((1, 1), (2, 2))
    assert not block.bn3.weight.any() and (block.bn2.weight == 1).all() and (block.downsample[1].weight == 1).all()
    assert network.fc.weight.std().item() == pytest.approx(0.01, rel=0.01) and not network.fc.bias.any()
    assert block.conv3.weight.std().item() == pytest.approx((2 / 1024) ** 0.5, rel=0.01)
    assert all(isinstance(each, Ghost) for each in network.modules() if isinstance(each, nn.BatchNorm2d))


def test_caffes_resnet_strides_on_the_1x1():
    network = imagenet_network("resnet-50", stride="1x1", flavor="caffe", zero_gamma=False)
    block = network.layer3[0]
    assert (block.conv1.stride, block.conv2.stride) == ((2, 2), (1, 1))
    assert (block.bn3.weight == 1).all() and block.bn3.eps == 1e-4
    assert block.conv3.weight.std().item() == pytest.approx((2 / 256) ** 0.5, rel=0.01)


def test_alexnet_bn_starts_at_the_norms_that_you_et_al_report():
    # UCB/EECS-2017-156, Table 4: weight and bias.
    published = {
        "conv1": (1.86, 0.098),
        "conv2": (5.546, 0.16),
        "conv3": (9.40, 0.196),
        "conv4": (8.15, 0.196),
        "conv5": (6.65, 0.16),
        "fc6": (30.7, 6.4),
        "fc7": (20.5, 6.4),
        "fc8": (20.2, 0.316),
    }
    network = imagenet_network("alexnet-bn")
    for name, norms in published.items():
        assert [each.norm().item() for each in network.get_submodule(name).parameters()] == pytest.approx(
            norms, rel=0.02
        )


def test_the_catalogue_lists_torchvisions_classifiers():
    from torchvision import models

    assert sorted(catalogue.TORCHVISION_MODELS) == models.list_models(models)


@pytest.mark.parametrize(
    ("model", "form"),
    [
        ("user_models:Classic", Form(3, channels_last=False)),
        ("user_models:Synchronised", Form(3)),
        ("user_models:FunctionalDropout", Form(3, one_group=True)),
        ("user_models:Recomputed", Form(3, one_group=True)),
        ("user_models:SequenceFirst", Form(3, one_group=True)),
        ("user_models:OwnNorm", Form(3, one_group=True)),
        ("resnet18", Form(3)),
        ("efficientnet_b0", Form(3)),
    ],
)
def test_the_probe_finds_how_a_model_must_run(model, form, photo_pack):
    assert traits_of(make_spec(model=model, image_size=64), read_header(photo_pack)).form == form


@pytest.mark.parametrize(("model", "channels"), [("user_models:grey", 1), ("user_models:Classic", 3)])
def test_grey_images_suit_a_model_of_one_channel_or_three(model, channels):
    spec = make_spec(model=model, data="fashion-sample", image_size=28)
    assert traits_of(spec, read_header(FASHION)).form.channels == channels


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("user_models:Counting", "buffer 'seen'"),
        ("user_models:AlwaysDropping", "in evaluation"),
        ("user_models:wrong_width", r"shape \(3, 7\)"),
        ("user_models:classic", "did you mean 'Classic'"),
        ("no_such_module:build", "no module 'no_such_module'"),
        ("alexnet", "image_size"),
    ],
)
def test_an_unfit_model_is_refused(model, message, photo_pack):
    with pytest.raises(UserError, match=message):
        traits_of(make_spec(model=model), read_header(photo_pack))


def test_the_seed_decides_the_initial_weights():
    first, again, other = (build_model(make_spec(seed=seed), 7, Form(3)).network.fc.weight for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize(
    ("model", "arguments"),
    [("resnet-tiny", {"width": 4}), ("resnet-tiny", {"width": 128}), ("alexnet-tiny", {"norm": "lrn"})],
)
def test_the_memory_estimate_follows_the_arguments(model, arguments):
    spec = make_spec(model=model, model_args=arguments, image_size=28)
    assert vars(spec.footprint) == pytest.approx(vars(probe(spec, 10, Form(1)).footprint), rel=0.1)


def test_the_memory_estimate_counts_further_outputs_and_larger_scenes():
    wide = make_spec(model="alexnet-bn", model_args={"outputs": 21_000}, image_size=None)
    assert wide.footprint.parameters == 60_965_224 + 20_000 * 4097
    usual = make_spec(model="mask-rcnn-tiny", augmentation=None, image_size=60)
    assert usual.replace(model_args={"max_size": 200}).footprint.activations == 2 * usual.footprint.activations

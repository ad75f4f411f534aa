"""The other forms of a convolution against torch's, and the networks that use them against plain ones."""

import copy

import pytest
import torch
from support import make_spec
from torch import nn
from torch.nn import functional

from largebatch.models import convolution, winograd
from largebatch.models.build import Form, build_model


def results(form, images, weight, bias, stride, padding):
    """The output, and the gradient of everything."""
    leaves = [each.detach().requires_grad_() for each in (images, weight, bias)]
    outputs = form(*leaves, stride, padding)
    upstream = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1)).to(outputs.dtype)
    return outputs, *torch.autograd.grad(outputs, leaves, upstream)


def error(ours, exact):
    assert ours.shape == exact.shape
    return ((ours - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-14), (torch.float32, 2e-6)])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize(
    ("form", "channels", "sides", "kernel", "stride", "padding"),
    [
        (convolution.by_winograd, 64, (8, 12), 3, 1, 1),
        (convolution.by_winograd, 5, (7, 14), 3, 1, 1),
        (convolution.by_product, 6, (5, 4), 1, 1, 0),
        (convolution.by_product, 6, (7, 8), 1, 2, 0),
        (convolution.with_product_gradient, 6, (7, 8), 3, 2, 1),
        (convolution.by_space_to_depth, 3, (16, 13), 7, 2, 3),
        (convolution.by_space_to_depth, 3, (27, 24), 11, 4, 0),
        (convolution.by_space_to_depth, 3, (24, 26), 11, 4, 2),
        (convolution.by_space_to_depth, 1, (14, 16), 4, 4, 0),
    ],
)
def test_each_form_is_torchs_convolution(
    form, channels, sides, kernel, stride, padding, layout, dtype, tolerance, monkeypatch
):
    monkeypatch.setattr(winograd, "CHUNK_PIXELS", 40)
    torch.manual_seed(0)
    images, weight = torch.randn(5, channels, *sides).relu(), torch.randn(9, channels, kernel, kernel)
    given = images.contiguous(memory_format=layout), weight.contiguous(memory_format=layout), torch.randn(9)
    ours = results(form, *(each.to(dtype) for each in given), stride, padding)
    exact = results(functional.conv2d, *(each.double() for each in given), stride, padding)
    assert max(map(error, ours, exact)) < tolerance


def test_a_stem_in_half_precision_gets_channels_for_tensor_cores():
    stem, images = convolution.Convolution(3, 8, 7, 2, 3), torch.randn(2, 3, 16, 16)
    stem.space_to_depth, shapes = True, []
    noting = torch.autograd.graph.saved_tensors_hooks(lambda saved: shapes.append(saved.shape), lambda _: None)
    with noting, torch.autocast("cpu", torch.bfloat16):
        ours = stem(images)
    assert (8, 16, 4, 4) in shapes and ours.dtype == torch.bfloat16
    assert error(ours.float(), stem(images)) < 0.01


def loss_and_gradients(network, images):
    images = images.clone().requires_grad_()
    loss = network(images).logsumexp(1).sum()
    return loss, *torch.autograd.grad(loss, [images, *network.parameters()])


@pytest.fixture
def every_form(monkeypatch):
    monkeypatch.setattr(convolution, "MANY_PIXELS", 1)
    monkeypatch.setattr(convolution, "products_are_fast", lambda: True)


def test_our_resnet_50_is_torchvisions(every_form):
    from torchvision import models

    model = build_model(make_spec(model="resnet-50", image_size=64, model_args={"zero_gamma": False}), 7, Form(3))
    stock = models.resnet50(num_classes=7).double()
    stock.load_state_dict(model.network.double().state_dict())
    images = torch.randn(4, 3, 48, 48, dtype=torch.float64).contiguous(memory_format=torch.channels_last)
    model.context.group = 4
    model.context.begin(torch.arange(4))
    assert max(map(error, loss_and_gradients(model.network, images), loss_and_gradients(stock, images))) < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wrn-16-4", "vgg-cifar", "hoffer-alexnet"])
def test_a_network_is_the_same_with_stock_convolutions(name, every_form):
    spec = make_spec(model=name, image_size=224 if "alexnet" in name else 32)
    ours = build_model(spec, 7, Form(3)).network.double().eval()
    stock = copy.deepcopy(ours)
    for module in stock.modules():
        if isinstance(module, nn.Conv2d):
            module.__class__ = nn.Conv2d
    images = torch.randn(2, 3, spec.image_size, spec.image_size, dtype=torch.float64)
    torch.testing.assert_close(
        loss_and_gradients(ours, images), loss_and_gradients(stock, images), atol=1e-11, rtol=1e-9
    )

"""Ghost BN, its running statistics, keyed dropout, LRN and the crop against slow references."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_spec
from torch import nn

from largebatch.data.finish import crop_by_pixels, crop_by_rows
from largebatch.models import ghost
from largebatch.models.alexnet import LocalResponseNorm
from largebatch.models.context import PassContext
from largebatch.models.dropout import keep_mask, use_keyed_dropout
from largebatch.models.running import RunningStatistics
from largebatch.placement import passes


def slow_ghost(inputs, groups, weight, bias):
    outputs, statistics = torch.empty_like(inputs), torch.empty(groups, 2, inputs.shape[1], dtype=inputs.dtype)
    size = len(inputs) // groups
    for group in range(groups):
        for channel in range(inputs.shape[1]):
            where = (slice(group * size, (group + 1) * size), channel)
            values = inputs[where]
            normalised = (values - values.mean()) / (((values - values.mean()) ** 2).mean() + 1e-5).sqrt()
            outputs[where] = normalised if weight is None else normalised * weight[channel] + bias[channel]
            statistics[group, :, channel] = torch.stack([values.mean(), values.var()]).detach()
    return outputs, statistics


@pytest.mark.parametrize("form", [ghost.by_formula, ghost.by_folding, ghost.by_chunks])
@given(
    groups=st.integers(1, 4),
    size=st.integers(2, 5),
    rest=st.lists(st.integers(1, 3), min_size=1, max_size=4),
    affine=st.booleans(),
    channels_last=st.booleans(),
)
def test_ghost_norm_and_its_gradients(form, groups, size, rest, affine, channels_last):
    torch.manual_seed(0)
    inputs = torch.randn(groups * size, *rest, dtype=torch.float64) * 3 + 1
    if channels_last:
        inputs = inputs.movedim(1, -1).contiguous().movedim(-1, 1)
    weight, bias = (torch.randn(rest[0], dtype=torch.float64) if affine else None for _ in range(2))
    leaves = [each.requires_grad_() for each in (inputs, weight, bias) if each is not None]
    ours, theirs = form(inputs, groups, weight, bias, 1e-5), slow_ghost(inputs, groups, weight, bias)
    torch.testing.assert_close(ours, theirs)
    upstream = torch.randn_like(inputs)
    torch.testing.assert_close(*(torch.autograd.grad(each[0], leaves, upstream) for each in (ours, theirs)))


@pytest.mark.parametrize("form", [ghost.by_formula, ghost.by_folding, ghost.by_chunks])
def test_bfloat16_keeps_its_type_and_layout_and_gets_float32_statistics(form):
    inputs = torch.randn(8, 4, 5, 5).bfloat16().contiguous(memory_format=torch.channels_last)
    outputs, statistics = form(inputs, 2, torch.ones(4), torch.zeros(4), 1e-5)
    assert outputs.dtype == torch.bfloat16 and outputs.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(statistics, slow_ghost(inputs.float(), 2, None, None)[1])


@given(st.integers(1, 5), st.integers(0, 3), st.sampled_from([1, 3]), st.sampled_from([torch.uint8, torch.float32]))
def test_the_cpus_crop_is_the_gpus(count, spare, channels, dtype):
    images = torch.randint(256, (count, 4 + spare, 4 + spare, channels)).to(dtype)
    shifts = torch.cat([torch.randint(spare + 1, (count, 2)), torch.randint(2, (count, 1))], 1)
    assert torch.equal(crop_by_rows(images, shifts, 4), crop_by_pixels(images, shifts, 4))


@given(
    rule=st.sampled_from(["per-step", "per-group"]),
    momentum=st.sampled_from([0.1, 0.5]),
    ranks=st.integers(1, 5),
    micro_groups=st.integers(1, 5),
)
def test_the_mean_of_the_ranks_running_statistics_is_the_sequential_one(rule, momentum, ranks, micro_groups):
    torch.manual_seed(0)
    spec, stock = make_spec(bn_update=rule), nn.BatchNorm1d(3, momentum=momentum).double()
    steps = torch.randn(3, spec.batch, 3, dtype=torch.float64) + 2
    shares = []
    for rank in range(ranks):
        layer, context = copy.deepcopy(stock), PassContext(spec.group)
        running = RunningStatistics(ghost.use_ghost_norm(layer, context), spec, ranks)
        for batch in steps:
            for number, part in enumerate(passes(spec, rank, ranks, micro_groups * spec.group)):
                context.begin(torch.tensor(part))
                layer(batch[part.start : part.stop])
                running.absorb(context.statistics, torch.tensor(part[::8]) // 8, number == 0)
        shares.append(torch.stack(running.shares(len(steps))))
    for batch in steps:
        if rule == "per-group":  # Hoffer's code forwards the groups in turn
            for group in batch.split(spec.group):
                stock(group)
        else:  # Goyal's workers each update their own copy
            workers = [copy.deepcopy(stock) for _ in range(spec.groups)]
            for worker, group in zip(workers, batch.split(spec.group), strict=True):
                worker(group)
            stock = workers[0]
            stock.running_mean = sum(worker.running_mean for worker in workers) / spec.groups
            stock.running_var = sum(worker.running_var for worker in workers) / spec.groups
    torch.testing.assert_close(sum(shares) / ranks, torch.stack([stock.running_mean, stock.running_var]))
    assert layer.num_batches_tracked == stock.num_batches_tracked


def test_masks_have_the_right_rate_and_no_correlation():
    keys = torch.arange(512)  # neighbouring keys are the hardest case
    first, second = (keep_mask(keys, draw, 1024, 0.3).double() for draw in (0, 1))
    assert first.mean() == pytest.approx(0.7, abs=0.003)
    for one, other in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert torch.corrcoef(torch.stack([one.flatten(), other.flatten()]))[0, 1].abs() < 0.006
    assert first.mean(0).std() == pytest.approx((0.21 / 512) ** 0.5, rel=0.1)
    assert first.mean(1).std() == pytest.approx((0.21 / 1024) ** 0.5, rel=0.1)


@pytest.mark.parametrize("kind", ["elements", "channels", "images"])
def test_keyed_layers_drop_what_their_originals_drop(kind):
    from torchvision.ops import StochasticDepth

    layer = {"elements": nn.Dropout(0.5), "channels": nn.Dropout2d(0.5), "images": StochasticDepth(0.5, "row")}[kind]
    context, ones = PassContext(4), torch.ones(64, 8, 6, 6)
    use_keyed_dropout(layer, context)
    context.begin(torch.arange(64))
    outputs = layer(ones)
    assert outputs.unique().tolist() == [0, 2]
    assert (outputs == outputs[:, :, :1, :1]).all() == (kind != "elements")
    assert (outputs == outputs[:, :1]).all() == (kind == "images")
    assert not torch.equal(layer(ones), outputs)
    context.begin(torch.arange(8, 16))
    assert torch.equal(layer(ones[:8]), outputs[8:16])
    assert torch.equal(layer.eval()(ones), ones)


def test_local_response_norm_is_torchs():
    inputs = 100 * torch.randn(2, 9, 4, 4, dtype=torch.float64)
    torch.testing.assert_close(LocalResponseNorm()(inputs), nn.LocalResponseNorm(5, 1e-4, 0.75)(inputs))

"""What CUDA's kernels refuse or wait for, where the CPU's do not."""

import torch

from simulator import state

INDEXING = {"index", "index_put_", "_index_put_impl_"}
READ_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
UNTAGGED_READ_BACK = {"nms", "_unique", "_unique2", "unique_dim", "unique_consecutive", "bincount"}


def check(operator, name, args, kwargs, tensors):
    """`tensors` are all those among the arguments."""
    if name == "copy_":
        destination, source, *non_blocking = args
        if isinstance(source, torch.Tensor) and destination.is_cuda != source.is_cuda and not any(non_blocking):
            state.host_waits("a blocking copy")
    elif name in INDEXING:
        _check_indexing(operator, *args)
    else:
        _check_devices(operator, tensors)
        if _reads_back(operator, name, kwargs):
            state.host_waits(name)
        if name.startswith(("_foreach_", "_fused_")):
            _check_lists(name, args)


def _reads_back(operator, name, kwargs):
    if kwargs.get("output_size") is not None:
        return False
    return name in UNTAGGED_READ_BACK or not READ_BACK.isdisjoint(operator.tags)


def _check_devices(operator, tensors):
    """A CPU tensor without dimensions counts as a number, unless it is written to."""
    written = tensors[:1] if operator._schema.is_mutable else []
    devices = {tensor.device for tensor in tensors if tensor.is_cuda or tensor.dim()}
    devices.update(tensor.device for tensor in written)
    if len(devices) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operator} was given "
            f"{' and '.join(sorted(map(str, devices)))} ({state.caller()})"
        )


def _check_indexing(operator, indexed, indices, *rest):
    indices = [index for index in indices if index is not None]
    values = [each for each in rest if isinstance(each, torch.Tensor)]
    if not indexed.is_cuda:
        raise RuntimeError(f"indices and values should be on the CPU, as the indexed tensor is ({state.caller()})")
    _check_devices(operator, [indexed, *values, *(index for index in indices if index.is_cuda)])
    fills_mask = len(indices) == 1 and values and values[0].numel() == 1 and not values[0].is_cuda
    if any(not index.is_cuda or (index.dtype == torch.bool and not fills_mask) for index in indices):
        state.host_waits("indexing by a mask or by CPU indices")


def _check_lists(name, args):
    """One kernel serves whole lists only if they have one type, and tensors that match have one dense layout."""
    lists = [each for each in args if isinstance(each, list | tuple) and each and isinstance(each[0], torch.Tensor)]
    fused = name.startswith("_fused_")
    if not (fused or state.watchers):
        return
    if "adam" in name:
        lists = lists[:4]  # the last list holds step counts
    one_type = len({tensor.dtype for each in lists for tensor in each}) == 1 or name == "_foreach_copy_"
    dense = all(_is_dense(tensor) for tensor in lists[0])
    if one_type and dense and all(len(set(map(_layout, row))) == 1 for row in zip(*lists, strict=True)):
        return
    if fused:
        raise RuntimeError(f"params, grads and state must have same dtype, device, and layout ({state.caller()})")
    for activity in state.watchers:
        activity.slow_lists.append(f"{name} ({state.caller()})")


def _layout(tensor):
    return tensor.shape, tuple(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def _is_dense(tensor):
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()

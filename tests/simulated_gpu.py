"""A GPU that only keeps the books. All runs on the CPU, but each tensor knows where it would be.

It raises where CUDA would, on a mix of devices, and counts what would cross the bus or wait.
"""

import collections
import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
aten = torch.ops.aten
_READS = ("item", "tolist", "__bool__", "__float__", "__int__", "__index__")
# The shape of their result depends on the values, so the host has to wait for those.
_WAITING = (aten.nonzero.default, aten.masked_select.default, aten._unique2.default)


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def placed(tensor, on_gpu):
    tensor.untyped_storage().is_on_gpu = on_gpu
    return tensor


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class _Calls(TorchFunctionMode):
    """What Python asks for: a tensor's device, a move, or its values."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = getattr(function, "__name__", ""), dict(keywords or {})
        first = arguments[0] if arguments and isinstance(arguments[0], torch.Tensor) else None
        is_there = first is not None and is_on_gpu(first)
        if name == "__get__" and is_there:
            known = {"device": GPU, "is_cpu": False}
            if function.__self__.__name__ in known:
                return known[function.__self__.__name__]
        elif name == "to":
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(
                *arguments[1:], **_no_copy(keywords)
            )
            if device is not None:
                return self.moved(
                    first.to(dtype or first.dtype), device.type == "cuda", non_blocking
                )
        elif name == "cpu":
            return self.moved(first, False)
        elif name in ("numpy", "__array__") and is_there:
            assert keywords.get("force"), "a tensor on a GPU has no numpy array"
            return self.moved(first.detach(), False).numpy()
        elif name in _READS and is_there:
            self.counts["waits"] += 1
        elif name == "__getitem__" and is_there and _has_list(arguments[1]):
            self.counts["waits"] += 1  # the list is sent with a blocking copy
        elif str(keywords.get("device")).startswith("cuda"):
            return placed(function(*arguments, **keywords | {"device": CPU}), True)
        return function(*arguments, **keywords)

    def moved(self, tensor, to_gpu, non_blocking=False):
        if is_on_gpu(tensor) == to_gpu:
            return tensor
        count_transfer(self.counts, tensor, to_gpu, non_blocking)
        return placed(tensor.clone(), to_gpu)


def _no_copy(keywords):
    return {name: value for name, value in keywords.items() if name != "copy"}


def _has_list(index):
    return any(isinstance(part, list) for part in (index if isinstance(index, tuple) else [index]))


def count_transfer(counts, tensor, to_gpu, non_blocking):
    if tensor.numel():
        counts["uploads" if to_gpu else "downloads"] += 1
        counts["bytes up" if to_gpu else "bytes down"] += tensor.nbytes
        counts["waits"] += not non_blocking


class _Kernels(TorchDispatchMode):
    """What would run on the device, the backward pass included."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        given = tensors_in([arguments, keywords])
        there = list(map(is_on_gpu, given))
        result = function(*arguments, **keywords or {})
        if function is aten.copy_.default:
            if there[0] != there[1] and (given[1].ndim or there[1]):
                count_transfer(self.counts, given[1], there[0], False)
            return result
        if not any(there):
            # Autograd makes tensors where it takes the forward pass to have been: on the CPU.
            if torch._C._current_graph_task_id() >= 0:
                for tensor in tensors_in(result):
                    placed(tensor, True)
            return result
        # CUDA takes a single number from the CPU, but no more.
        strays = [each for each, at in zip(given, there, strict=True) if not at and each.ndim]
        assert not strays, f"{function} mixes devices"
        self.counts["waits"] += function in _WAITING
        for tensor in tensors_in(result):
            placed(tensor, True)
        return result


@contextlib.contextmanager
def simulated_gpu():
    """Yields the counts of uploads, downloads, their bytes, and waits for the device."""
    counts = collections.Counter()
    with _Calls(counts), _Kernels(counts):
        yield counts

"""A stand-in for a GPU, which counts what crosses between it and the host.

Its tensors are on torch's meta device, so code takes the paths that it takes off the CPU. A dispatch mode keeps their
values in host memory and computes on those. As CUDA does, it refuses to mix them with the host's tensors.
"""

import functools
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("meta")
aten = torch.ops.aten
_COPIES = {aten._to_copy, aten.copy_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._lazy_clone}


def _is_on_device(value):
    return isinstance(value, Tensor) and value.device == DEVICE


def _values(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(
        tensor.untyped_storage().values, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _on_device(values):
    values = values.clone() if values.storage_offset() else values
    tensor = torch.empty_strided(values.shape, values.stride(), dtype=values.dtype, device=DEVICE)
    tensor.untyped_storage().values = values.untyped_storage()
    return tensor


class Accelerator(TorchDispatchMode):
    """`reads` counts each operation for which the host waits, and `uploads` lists the shapes that it sends."""

    def __init__(self):
        super().__init__()
        self.reset()

    def reset(self):
        self.kernels, self.reads, self.uploads = Counter(), Counter(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, packet = kwargs or {}, func.overloadpacket
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor)]
        given = [one for one in tensors if _is_on_device(one)]
        is_view = func.is_view or torch.Tag.inplace_view in func.tags or packet is aten._unsafe_view
        if is_view or not (given or kwargs.get("device") == DEVICE):
            return func(*args, **kwargs)
        stays = kwargs.get("device") in (None, DEVICE) and (packet is not aten.copy_ or _is_on_device(args[0]))
        from_host = [one for one in tensors if not _is_on_device(one) and one.numel()]
        if packet in _COPIES or (packet in _INDEXING and _is_on_device(args[0])):
            self.uploads += [tuple(one.shape) for one in from_host if stays and (one.ndim or packet in _COPIES)]
        elif any(one.ndim for one in from_host) or (
            from_host and not _is_on_device(args[0]) and func._schema.is_mutable
        ):
            raise RuntimeError(f"{func} expected all tensors to be on the same device.")
        is_sized_by_values = torch.Tag.dynamic_output_shape in func.tags and kwargs.get("output_size") is None
        if packet in _INDEXING:
            is_sized_by_values = any(_is_on_device(one) and one.dtype == torch.bool for one in args[1])
        if is_sized_by_values or torch.Tag.data_dependent_output in func.tags or (packet in _COPIES and not stays):
            self.reads[str(packet)] += 1
        elif packet not in _NO_KERNEL:
            self.kernels[str(packet)] += 1
        values = {id(one): _values(one) for one in given}
        args, kwargs = tree_map(lambda one: values.get(id(one), one), (args, kwargs))
        kwargs |= {"device": "cpu"} if "device" in kwargs else {}
        result = (aten.clone if packet is aten._lazy_clone else func)(*args, **kwargs)
        written = {id(values[id(one)]): one for one in given}

        def returned(one):
            if id(one) in written:
                return written[id(one)]
            return _on_device(one) if stays and isinstance(one, Tensor) else one

        return tree_map(returned, result)


@contextmanager
def accelerator():
    """The patches are for what torch and the engine do differently on the meta device, where they expect no values."""

    def by_way_of_the_host(make, data, *args, device=None, **options):
        return make(data, *args, **options).to(device) if device else make(data, *args, **options)

    tensor, generator, autocast = torch.tensor, torch.Generator, torch.autocast.__init__
    with pytest.MonkeyPatch.context() as patch:
        for name in ("tensor", "as_tensor"):
            patch.setattr(torch, name, functools.partial(by_way_of_the_host, getattr(torch, name)))
        patch.setattr(Tensor, "new_tensor", lambda like, data: tensor(data, dtype=like.dtype).to(like.device))
        patch.setattr(Tensor, "is_meta", False)
        patch.setattr(torch, "Generator", lambda device="cpu": generator())
        patch.setattr(torch.autocast, "__init__", lambda self, _, *args, **more: autocast(self, "cpu", *args, **more))
        patch.setattr(torch, "is_autocast_enabled", lambda _=None: False)
        with Accelerator() as mode:
            yield mode

"""Seeded tensors, awkward layouts, and copies that keep them."""

import zlib

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
FLOATS = (F16, BF16, F32)
_SHORT_NAMES = {F16: "f16", BF16: "bf16", F32: "f32", E4M3: "e4m3", E5M2: "e5m2", E8M0: "e8m0"}
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def short_name(dtype):
    return _SHORT_NAMES[dtype]


class Random:
    """A source of tensors that depends only on its seed, which may be any printable value."""

    def __init__(self, seed=0, device="cpu"):
        self.device = device
        self.generator = torch.Generator(device).manual_seed(zlib.crc32(str(seed).encode()))

    def uniform(self, shape, low=0.0, high=1.0, dtype=F32):
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self.generator).to(dtype)

    def normal(self, shape, dtype=F32):
        """Standard normal values, with one in 64 made 8 times larger."""
        values = torch.randn(shape, generator=self.generator, device=self.device)
        return torch.where(self.uniform(shape) < 1 / 64, 8 * values, values).to(dtype)

    def integers(self, shape, low, high, dtype=torch.int64):
        return torch.randint(low, high, shape, generator=self.generator, device=self.device, dtype=dtype)

    def permutation(self, size):
        return torch.randperm(size, generator=self.generator, device=self.device)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def bits(tensor):
    return tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])


def storage_bytes(tensor):
    """All the memory behind a tensor, inside its view or not."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def assert_same_bits(actual, expected, when=""):
    """Compares tensors, or like collections of them. Any NaN matches any other."""
    for a, b in zip(tensors_in(actual), tensors_in(expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        differs = bits(a) != bits(b)
        if a.is_floating_point():
            differs &= ~(a.float().isnan() & b.float().isnan())
        places = differs.nonzero()
        count = len(places)
        assert count == 0, f"elements differ, first at {places[0].tolist()} {when}"


class Copier:
    """Copies a collection's tensors to a device, keeping their strides, offsets and shared storage."""

    def __init__(self, device):
        self.device = device
        self.storages = {}

    def __call__(self, tree):
        return tree_map_only(torch.Tensor, self._copy, tree)

    def _copy(self, tensor):
        source = storage_bytes(tensor)
        key = source.data_ptr()
        if key not in self.storages:
            self.storages[key] = source, source.to(self.device, copy=True)
        storage = self.storages[key][1].untyped_storage()
        copy = torch.empty(0, dtype=tensor.dtype, device=self.device)
        return copy.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def copy_back(self):
        for source, copy in self.storages.values():
            source.copy_(copy)


def poisoned(shape, dtype, device="cpu"):
    """Memory with every bit set: NaN in a float dtype, and -1 in a signed integer one."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    storage_bytes(tensor).fill_(0xFF)
    return tensor


def embedded(tensor, *, aligned=True, inner_step=1):
    """The same values inside poisoned memory, with an offset, gaps, and the outer dimensions reversed.

    Rows start on 16-byte boundaries if `aligned`, and off them otherwise.
    """
    if tensor.dim() == 0:
        return embedded(tensor[None], aligned=aligned)[0]
    *outer, inner = tensor.shape
    unit = 16 // tensor.element_size()
    margin = unit if aligned else 1
    row = -(-inner * inner_step // unit) * unit + 2 * unit
    buffer = poisoned([*(size + 1 for size in reversed(outer)), row], tensor.dtype, tensor.device)
    buffer = buffer.permute(*reversed(range(len(outer))), len(outer))
    view = buffer[(*[slice(1, None)] * len(outer), slice(margin, margin + inner * inner_step, inner_step))]
    bits(view).copy_(bits(tensor))
    return view

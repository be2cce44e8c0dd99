"""Paged caches: describing one to the ops, and filling it."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from indexcache import backends
from indexcache.backends import reference
from indexcache.backends.gates import Work
from indexcache.ops import arguments, shapes
from indexcache.ops.library import can_skip_dispatcher, is_inference, op


@dataclass(frozen=True, eq=False)
class PagedCache:
    """An engine's cache, which the ops take in place of `k`, `kv` or `v` and read where it lies.

    `pages` is [N,P,D] or [N,P,G,D] floats, or uint8 [N,P,bytes] in a `format`. Position s of request r is token
    `s % P` of page `block_table[r, s // P]`. Batch row b is request b, unless `requests`, [T] or [B,T], names one for
    each query. A key whose page or request number is out of range does not exist, and is never read.

    >>> import torch
    >>> from indexcache import PagedCache, index_scores
    >>> pages = torch.arange(6.0).view(3, 2, 1)  # three pages of two keys
    >>> cache = PagedCache(pages, block_table=torch.tensor([[2, 0]]))
    >>> index_scores(torch.ones(1, 1, 1), cache, torch.ones(1, 1))
    tensor([[4., 5., 0., 1.]])
    """

    pages: Tensor
    block_table: Tensor
    format: str | None = None
    requests: Tensor | None = None


def write_cache(pages: Tensor, slots: Tensor, values: Tensor, *, format: str | None = None, ue8m0: bool = True) -> None:
    """Quantises floating `values` [...,D] or [...,G,D] to `format`, and stores them in `pages` at `slots` [...].

    A slot is the integer `page * P + token`. A negative one is skipped, and one that is named twice gets the later
    row. `ue8m0` rounds the "fp8" format's scales up to powers of two, which the other FP8 formats always do.
    A cache holds no gradients.

    >>> import torch
    >>> from indexcache import write_cache
    >>> pages = torch.zeros(2, 2, 1)
    >>> write_cache(pages, torch.tensor([3, -1]), torch.tensor([[7.0], [8.0]]))
    >>> pages.flatten()
    tensor([0., 0., 0., 7.])
    """
    arguments.tensors(pages=pages, slots=slots, values=values)
    if torch.is_grad_enabled() and (values.requires_grad or pages.requires_grad):
        raise ValueError("values or pages require a gradient, which a cache cannot hold; detach them")
    call = pages, slots, values, arguments.choice("format", format), arguments.flag("ue8m0", ue8m0)
    if can_skip_dispatcher(pages, slots, values, or_cuda=True):
        WriteCache(*call).run()
    else:
        torch.ops.indexcache.write_cache.default(*call)


def hadamard(x: Tensor) -> Tensor:
    """`x` [...,D] times the orthonormal Hadamard matrix, for D a power of two. It is its own inverse.

    Applied to both queries and keys it keeps their dot products, and spreads outliers before quantising.
    The result has the shape and the floating dtype of `x`.

    >>> import torch
    >>> from indexcache import hadamard
    >>> hadamard(torch.tensor([2.0, 0, 0, 0]))
    tensor([1., 1., 1., 1.])
    """
    arguments.tensors(x=x)
    shapes.check_hadamard(x)
    if not is_inference(x):
        return reference.times_hadamard(x)
    return Hadamard(x).run() if can_skip_dispatcher(x, or_cuda=True) else torch.ops.indexcache.hadamard.default(x)


def unpack(name: str, value: Any) -> tuple[Tensor, Tensor | None, Tensor | None, str | None]:
    """The tensor of keys, and the three arguments that an op takes for a paged one."""
    if not isinstance(value, PagedCache):
        return value, None, None, None
    arguments.tensors(**{f"{name}.pages": value.pages, "block_table": value.block_table})
    if value.requests is not None:
        arguments.tensors(requests=value.requests)
    return value.pages, value.block_table, value.requests, arguments.choice("format", value.format)


def unpack_values(v: Any, kv: Tensor | PagedCache) -> Tensor:
    """The tensor of values, which an op finds through the keys' table."""
    values, table, requests, format = unpack("v", v)
    if isinstance(v, PagedCache) != isinstance(kv, PagedCache):
        raise TypeError("v must be a PagedCache if kv is one, and a tensor otherwise")
    if format is not None:
        raise ValueError(f"v must have pages of floats, since format {format!r} cannot hold values alone")
    if isinstance(kv, PagedCache) and not (_is_same(table, kv.block_table) and _is_same(requests, kv.requests)):
        raise ValueError("v must have the block_table and the requests of kv")
    return values


@op("write_cache(Tensor(a!) pages, Tensor slots, Tensor values, str? format, bool ue8m0) -> ()")
class WriteCache(NamedTuple):
    pages: Tensor
    slots: Tensor
    values: Tensor
    format: str | None
    ue8m0: bool

    def allocate(self) -> None:
        shapes.check_write(self.pages, self.slots, self.values, self.format)

    def run(self) -> None:
        self.allocate()
        pages, slots, values, format, ue8m0 = self
        room = pages.shape[0] * pages.shape[1]
        # On an accelerator this check would stall the stream, so there such a slot is skipped.
        if slots.numel() and slots.is_cpu and int(slots.max()) >= room:
            raise ValueError(f"slots holds {int(slots.max())}, but pages has only {room} slots")
        if not values.numel() or not room:
            return
        if slots.dim() != 1:
            slots, values = slots.reshape(-1), values.reshape(slots.numel(), *values.shape[slots.dim() :])
        cache_kernels(pages.device, "write_cache", values, format).write_cache(pages, slots, values, format, ue8m0)
        torch.autograd.graph.increment_version(pages)


@op("hadamard(Tensor x) -> Tensor", no_grad=True)  # torch serves the calls that need a gradient
class Hadamard(NamedTuple):
    x: Tensor

    def allocate(self) -> Tensor:
        shapes.check_hadamard(self.x)
        return self.x.new_empty(self.x.shape)

    def run(self) -> Tensor:
        x, out = self.x, self.allocate()
        kernels = cache_kernels(x.device, "hadamard", x)
        if x.numel():
            kernels.hadamard(x.reshape(-1, x.shape[-1]), out.view(-1, x.shape[-1]))
        return out


class _CacheKernels(Protocol):
    def write_cache(self, pages: Tensor, slots: Tensor, rows: Tensor, format: str | None, ue8m0: bool, /) -> None: ...

    def hadamard(self, x: Tensor, out: Tensor, /) -> None: ...


def cache_kernels(device: torch.device, step: str, rows: Tensor, format: str | None = None) -> _CacheKernels:
    """Those of the back end that has a kernel for `step`. Where none has, the reference serves, with no warning."""
    work = Work((step,), row_bytes=4 * rows.shape[-1], format=format)
    return cast(_CacheKernels, backends.UNNAMED[backends.automatic(device, work)])


def _is_same(a: Tensor | None, b: Tensor | None) -> bool:
    """Passing one tensor for both spares the comparison, which waits for the device."""
    return a is b or (a is not None and b is not None and a.device == b.device and torch.equal(a, b))

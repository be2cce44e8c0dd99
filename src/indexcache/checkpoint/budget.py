"""Which weights stay in memory under a limit."""

import math
import numbers
import re
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

EXPERTS_AHEAD = 2  # that are being read while one is multiplied


class Kind(IntEnum):
    """In the order in which they are given memory: by how much reading a byte of it saves."""

    INDEXER = 0
    LINEAR = 1
    EXPERTS = 2
    EMBEDDING = 3


class Need(NamedTuple):
    """Of a module that can be streamed."""

    kind: Kind
    block: int
    resident_bytes: int
    stored_bytes: int
    bytes_at_once: int  # in memory while it is streamed


def need_of(name: str, kind: Kind, block: int, stored: int, widened: int, *, experts: int, is_quantized: bool) -> Need:
    """From a module's bytes as they are stored, and in the model's dtype."""
    absorbed = widened if name.endswith("kv_b_proj") else 0  # latent attention keeps this one widened too
    at_once = {Kind.EMBEDDING: 0, Kind.EXPERTS: stored // experts * (EXPERTS_AHEAD + 2)}.get(kind, stored)
    return Need(kind, block, stored + absorbed if is_quantized else widened, stored, at_once)


class Budget(NamedTuple):
    resident: list[bool]  # for each need
    holds_experts: bool  # whether there is room to keep the experts of the layer that is running


def divide(limit: float, fixed_bytes: int, needs: Sequence[Need]) -> Budget:
    """`fixed_bytes` are those of the norms, routers and the like, which are resident whatever the limit."""
    room = limit - fixed_bytes
    if sum(need.resident_bytes for need in needs) <= room:
        return Budget([True] * len(needs), holds_experts=False)

    block_bytes: Counter[int] = Counter()
    for need in needs:
        block_bytes[need.block] += need.bytes_at_once
    room -= sum(size for _, size in block_bytes.most_common(2))  # the one that runs, and the one that is being read
    layer_of_experts = max((need.stored_bytes for need in needs if need.kind == Kind.EXPERTS), default=math.inf)
    if holds_experts := layer_of_experts <= room:
        room -= layer_of_experts

    resident = [False] * len(needs)
    for place in sorted(range(len(needs)), key=lambda place: needs[place].kind):
        if needs[place].resident_bytes <= room:
            resident[place] = True
            room -= needs[place].resident_bytes
    return Budget(resident, holds_experts)


def parse_size(name: str, size: object) -> int:
    """Bytes, from a number or from text. K, M, G and T are powers of 1024, with or without the i."""
    if isinstance(size, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])i?)?b?", size.strip().lower())):
        return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
    if isinstance(size, numbers.Real) and not isinstance(size, bool) and 0 <= float(size) < math.inf:
        return int(float(size))
    raise ValueError(f"{name} must be a number of bytes or a size such as 512MiB or 20GiB, not {size!r}")

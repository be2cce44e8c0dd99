"""The function that makes a dense model's masks.

A causal mask, with padding or packing, becomes the counts of attention/positions.py. They are int64 [B,1,1,W], since
transformers hands on a mask of four axes unread. Every other mask is stock's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from indexcache.attention.chunks import token_spans
from indexcache.attention.positions import Positions
from indexcache.hf.packing import Packing


def mask(implementation: str, **arguments: Any) -> Any:
    """Takes the arguments of transformers' `sdpa_mask`."""
    counts = _counts(**arguments)
    if counts is not None:
        return counts[:, None, None]
    # A model may ask whether its implementation is "sdpa" to learn what a skipped mask means, so none is skipped.
    return _stock_function(implementation)(**{**arguments, "allow_is_causal_skip": False})


def is_counts(mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.dtype == torch.int64 and mask.shape[1:-1] == (1, 1)


def as_stock(implementation: str, counts: Tensor, query: Tensor, slots: int, config: object) -> Any:
    """The mask that `counts` stand for, for `query` [B,H,T,D] and so many keys."""
    positions = Positions(counts, query.shape[2])
    firsts, lasts = positions.to_slots(positions.starts.int().clone()), positions.query_slots()
    return _stock_function(implementation)(
        batch_size=len(query),
        q_length=query.shape[2],
        kv_length=slots,
        mask_function=lambda row, head, token, slot: (slot >= firsts[row, token]) & (slot <= lasts[row, token]),
        attention_mask=positions.valid_slots(slots),
        allow_is_causal_skip=False,
        dtype=query.dtype,
        device=query.device,
        config=config,
    )


def _stock_function(implementation: str) -> Callable[..., Any]:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    return ALL_MASK_ATTENTION_FUNCTIONS[implementation]


def _counts(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    **arguments: Any,
) -> Tensor | None:
    """[B,W], or None for a mask of another kind."""
    if kv_offset or "allow_is_bidirectional_skip" in arguments or _slides(kv_length, arguments):
        return None
    if not _is_plainly_causal(q_length, arguments):
        sequences = _sequences(batch_size, q_length, kv_length, int(q_offset), arguments)
        if sequences is None:
            return None
        if edges := int(sequences.max()):
            return Packing(sequences, edges).counts(attention_mask) if kv_length == q_length else None

    slots = torch.arange(-kv_length, 1, device=arguments["device"]) + (q_offset + q_length)
    if attention_mask is None:
        return slots.expand(batch_size, -1).contiguous()
    valid_before = functional.pad(attention_mask.cumsum(-1, dtype=torch.int64), (1, 0))
    return slots.where(slots < 0, valid_before[:, slots.clamp(0, attention_mask.shape[-1])])


def _slides(kv_length: int, arguments: dict[str, Any]) -> bool:
    """A window that is no shorter than the model's context does not count, until the keys outgrow it."""
    window = arguments.get("local_size")
    if window is None:
        return False
    return window < max(kv_length, getattr(arguments["config"], "max_position_embeddings", window + 1))


def _is_plainly_causal(q_length: int, arguments: dict[str, Any]) -> bool:
    """Whether that is known without reading a tensor."""
    from transformers.masking_utils import causal_mask_function

    if arguments["mask_function"] is causal_mask_function or arguments.get("allow_is_causal_skip"):
        return True
    # Packing and blocks of image tokens change nothing for one token. Only a model's own function needs vmap.
    return q_length == 1 and not arguments.get("use_vmap")


def _sequences(batch_size: int, q_length: int, kv_length: int, past: int, arguments: dict[str, Any]) -> Tensor | None:
    """[B,T]: the number of each token's sample, if the mask's function is causal within samples."""
    from transformers.masking_utils import sdpa_mask

    function = {name: arguments[name] for name in ("mask_function", "use_vmap", "device") if name in arguments}
    slots, runs = torch.arange(kv_length, device=arguments["device"]), []
    for span in token_spans(batch_size, q_length, kv_length):
        own = slots[past + span.start : past + span.stop, None]
        allowed: Any = sdpa_mask(
            batch_size, len(own), kv_length, past + span.start, allow_is_causal_skip=False, **function
        )
        firsts = allowed[:, 0].to(torch.uint8).argmax(-1)
        if not torch.equal(allowed[:, 0], (slots >= firsts[..., None]) & (slots <= own)):
            return None
        runs.append(firsts)
    firsts, own = torch.cat(runs, 1), slots[past : past + q_length]
    is_first = firsts != functional.pad(firsts[:, :-1], (1, 0))
    return is_first.cumsum(1) if ((firsts == own) | ~is_first).all() else None

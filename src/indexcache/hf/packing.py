"""Finding the samples that are packed into one row, however the caller marks them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Packing(NamedTuple):
    sequences: Tensor  # [B,T]: the number of each token's sample, from 0 in each row
    edges: int  # no row has more boundaries between samples

    def counts(self, padding: Tensor | None) -> Tensor:
        """[B,W], which jump at each new sample. attention/positions.py says what these are."""
        valid = torch.ones_like(self.sequences) if padding is None else padding.to(self.sequences)
        unused = torch.arange(-self.edges, 1, device=valid.device).expand(len(valid), -1)
        return torch.cat([unused, valid.cumsum(1) + self.sequences], 1)

    def position_ids(self, padding: Tensor | None) -> Tensor:
        """[B,T], from 0 in each sample."""
        valid = torch.ones_like(self.sequences) if padding is None else padding.to(self.sequences)
        earlier = valid.cumsum(1) - valid
        is_first = functional.pad(self.sequences.diff() > 0, (1, 0))
        return earlier - earlier.where(is_first, 0).cummax(1).values


def prepare_packing(tokens: Tensor, kwargs: dict[str, Any]) -> Packing | None:
    """Gives packed samples positions of their own, and no cache unless the caller brings one."""
    if (packing := find_packing(tokens, kwargs)) is None:
        return None
    padding, cache = kwargs.get("attention_mask"), kwargs.get("cache")
    if cache is None:
        kwargs["use_cache"] = False
    elif cache.is_compileable or cache.get_seq_length() or len(tokens) > 1 or padding is not None:
        raise ValueError("packed sequences cannot continue a cache, and fill only a dynamic one from one unpadded row")
    if kwargs.get("position_ids") is None:
        kwargs["position_ids"] = packing.position_ids(padding)
    return packing


def find_packing(tokens: Tensor, kwargs: Mapping[str, Any]) -> Packing | None:
    """From a decoder's arguments: `cu_seq_lens_q`, or else `seq_idx`, or else `position_ids` that start again.

    None if every row of `tokens` [B,T,...] holds one sample.
    """
    batch, length = tokens.shape[:2]
    if length == 1:
        return None
    edges, position_ids = kwargs.get("cu_seq_lens_q"), _text_positions(kwargs.get("position_ids"))
    seq_idx = kwargs.get("seq_idx") if edges is None else _from_edges(edges.to(tokens.device), batch, length)
    marks = position_ids if seq_idx is None and edges is None else seq_idx
    if marks is None or marks.shape[-1] != length:
        return None
    marks, padding = marks.to(tokens.device).expand(batch, -1), kwargs.get("attention_mask")
    valid = torch.ones_like(marks, dtype=torch.bool) if padding is None else padding[:, -length:].to(marks).bool()

    # Padding may hold any mark, so each token is compared with the last valid one before it.
    places = torch.arange(length, device=marks.device).where(valid, -1)
    previous = functional.pad(places.cummax(1).values[:, :-1], (1, 0), value=-1)
    earlier_marks = marks.gather(1, previous.clamp_min(0))
    if seq_idx is None:
        # After right padding, `generate` counts on from the padding's position. That falls, but not to 0.
        follows_padding = previous < places - 1
        starts_again = (marks <= earlier_marks) & (~follows_padding | (marks == 0))
    else:
        starts_again = marks != earlier_marks
    is_first = valid & (previous >= 0) & starts_again
    sequences = is_first.cumsum(1)
    if edges is not None:
        return Packing(sequences, len(edges) - 2)
    if torch.compiler.is_compiling():  # the number of samples sets a shape
        torch._assert_async(~is_first.any(), "a compiled model needs cu_seq_lens_q to keep packed sequences apart")
        return None
    most = int(sequences.max())
    return Packing(sequences, most) if most else None


def _from_edges(edges: Tensor, batch: int, length: int) -> Tensor | None:
    """The `seq_idx` that says the same, or None if each row is one sample."""
    if batch == 1 and edges.dim() == 1 and (torch.compiler.is_compiling() or int(edges[-1]) == length):
        places = torch.arange(length, device=edges.device)
        return torch.searchsorted(edges[1:].to(places), places, right=True)[None] if len(edges) > 2 else None
    if edges.tolist() == list(range(0, batch * length + 1, length)):
        return None
    raise ValueError(f"cu_seq_lens_q must divide one row of packed sequences, and end at its length of {length}")


def _text_positions(position_ids: Tensor | None) -> Tensor | None:
    """Positions that fail to rise only at a new sample.

    A multimodal model's three axes repeat within an image, but are all 0 only at a sample's start. A fourth, which
    comes first, counts the tokens.
    """
    if position_ids is None or position_ids.dim() < 3:
        return position_ids
    if len(position_ids) in (1, 4):
        return position_ids[0]
    return torch.arange(1, position_ids.shape[-1] + 1, device=position_ids.device) * position_ids.any(0)

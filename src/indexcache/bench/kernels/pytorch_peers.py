"""What one would write in PyTorch without indexcache."""

import torch
from torch import Tensor
from torch.nn import functional


def select_as_transformers(q: Tensor, k: Tensor, weights: Tensor, top_k: int) -> Tensor:
    """The formula in fp32, through a [T,H,S] tensor."""
    per_head = (q.float() @ k.float().mT * q.shape[-1] ** -0.5).relu()
    return (weights[:, None] @ per_head)[:, 0].topk(top_k).indices


def select_for_the_compiler(q: Tensor, k: Tensor, weights: Tensor, top_k: int) -> Tensor:
    """The formula in the inputs' dtype, written so that torch.compile fuses all between the product and top-k."""
    return ((q @ k.mT).relu() * weights[..., None]).sum(1).topk(top_k, sorted=False).indices


def select_in_tiles(q: Tensor, k: Tensor, weights: Tensor, top_k: int) -> Tensor:
    """The formula in the inputs' dtype, in tiles that stay in cache. In bf16 it rounds every dot product."""
    scores = weights.new_empty(len(q), len(k))
    rows, elements = (8, 1 << 20) if q.is_cpu else (128, 1 << 27)
    columns = elements // (min(rows, len(q)) * q.shape[1])
    for t in range(0, len(q), rows):
        tile_weights = weights[t : t + rows, None].to(q.dtype)
        for s in range(0, len(k), columns):
            per_head = (q[t : t + rows] @ k[s : s + columns].mT).relu_()
            scores[t : t + rows, s : s + columns] = (tile_weights @ per_head)[:, 0]
    return scores.topk(top_k, sorted=False).indices


def attend_by_gathering(q: Tensor, kv: Tensor, indices: Tensor, scale: float, v_dim: int, tile: int) -> Tensor:
    """Gather, then matrix products in the inputs' dtype, `tile` queries at a time. A few stay in cache."""
    outputs = []
    for q_tile, chosen in zip(q.split(tile), indices.split(tile), strict=True):
        rows = kv.index_select(0, chosen.flatten()).unflatten(0, chosen.shape)
        weights = (q_tile @ rows.mT * scale).softmax(-1, dtype=torch.float32).to(q.dtype)
        outputs.append(weights @ rows[..., :v_dim])
    return torch.cat(outputs)


def select_grouped_in_tiles(q: Tensor, k: Tensor, weights: Tensor, bias: Tensor, top_k: int) -> Tensor:
    """As `select_in_tiles`, for `k` [S,G,D] and with a bias."""
    scores, groups = weights.new_empty(len(q), len(k)), k.shape[1]
    rows, elements = (64, 1 << 20) if q.is_cpu else (512, 1 << 27)
    columns = elements // (min(rows, len(q)) * q.shape[1])
    for t in range(0, len(q), rows):
        q_tile, tile_weights, tile_bias = (
            x[t : t + rows].to(q.dtype).unflatten(1, (groups, -1)).transpose(0, 1).flatten(1, 2)
            for x in (q, weights[..., None], bias[..., None])
        )
        for s in range(0, len(k), columns):
            per_head = tile_bias.baddbmm(q_tile, k[s : s + columns].permute(1, 2, 0)).relu_().mul_(tile_weights)
            scores[t : t + rows, s : s + columns] = per_head.sum(0).unflatten(0, (-1, q.shape[1] // groups)).sum(1)
    return scores.topk(top_k, sorted=False).indices


def attend_grouped_by_gathering(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, scale: float) -> Tensor:
    """Gathers a query's rows of `k` and `v` [S,G,D], and then calls SDPA with each group's heads as its queries."""
    outputs, tile = [], 1 if q.is_cpu else 256
    for q_tile, chosen in zip(q.split(tile), indices.split(tile), strict=True):
        keys, values = (
            x.transpose(0, 1).index_select(1, chosen.flatten()).unflatten(1, chosen.shape).transpose(0, 1)
            for x in (k, v)
        )
        by_group = q_tile.unflatten(1, (k.shape[1], -1))
        outputs.append(functional.scaled_dot_product_attention(by_group, keys, values, scale=scale).flatten(1, 2))
    return torch.cat(outputs)

"""A stock dense model in float64, whose attention applies the selection as a mask that a plain formula makes."""

import itertools

import torch
import transformers
from transformers.masking_utils import sdpa_mask

K, SINK, LOCAL = 12, 1, 3  # the last two are the defaults for this k

_numbers = itertools.count()


def _selected(logits, seen):
    """bool [B,1,T,S], from logits [B,H,T,S] and the keys that each query sees."""
    scores = logits.masked_fill(~seen, -torch.inf).softmax(-1).sum(1, keepdim=True)
    place = seen.cumsum(-1)
    scores = scores.masked_fill((place <= SINK) | (place > place[..., -1:] - LOCAL), torch.inf).masked_fill(~seen, -1)
    return seen & (scores.argsort(dim=-1, descending=True, stable=True).argsort(-1) < K)


def _sees_later_tokens(seen):
    return bool(seen.triu(1 + seen.shape[-1] - seen.shape[-2]).any())


def with_oracle(model, pattern):
    """Changes `model`, and returns it. As under a patch, a call whose tokens see later ones is dense."""
    config, latest = model.config.get_text_config(), []
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    full = [layer for layer, kind in enumerate(kinds) if kind in ("full_attention", "hybrid")]
    letters = dict(zip(full, pattern, strict=True))

    def attention(module, q, k, v, attention_mask, scaling=None, s_aux=None, **kwargs):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        logits, seen = q @ k.mT * (scaling or q.shape[-1] ** -0.5), attention_mask
        if module.layer_idx in letters and not _sees_later_tokens(seen):
            if letters[module.layer_idx] == "F":
                latest.append(_selected(logits.detach(), seen))
            seen = latest[-1][:, :, -q.shape[2] :]
        sinks = torch.full((q.shape[1],), -1e30) if s_aux is None else s_aux
        sinks = sinks.to(logits).view(-1, 1, 1).expand(*logits.shape[:-1], 1)
        weights = torch.cat([logits.masked_fill(~seen, -torch.inf), sinks], -1).softmax(-1)[..., :-1]
        return (weights @ v).transpose(1, 2).contiguous(), None

    name = f"oracle {next(_numbers)}"
    transformers.AttentionInterface.register(name, attention)
    transformers.AttentionMaskInterface.register(name, lambda **x: sdpa_mask(**x | {"allow_is_causal_skip": False}))
    config._attn_implementation, config._experts_implementation = {"": name}, "eager"
    for part in [model] if config is model.config else [model.get_decoder(), model.get_output_embeddings()]:
        part.double()
    return model

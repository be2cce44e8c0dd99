"""The shapes of the transformers objects that we use. Families add parts of their own, which stay untyped."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

Projection = Callable[..., Tensor]  # a linear layer or a norm, or whatever an adapter or a quantiser put in its place


class Config(Protocol):
    model_type: str
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int

    def __getattr__(self, name: str) -> Any: ...


class IndexerModule(Protocol):
    layer_idx: int

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def __getattr__(self, name: str) -> Any: ...


class AttentionModule(Protocol):
    config: Config
    layer_idx: int
    scaling: float
    training: bool

    def __getattr__(self, name: str) -> Any: ...


class LatentModule(AttentionModule, Protocol):
    num_heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    kv_a_proj_with_mqa: Projection
    kv_a_layernorm: Projection
    kv_b_proj: nn.Module
    o_proj: Projection


class GroupedModule(AttentionModule, Protocol):
    head_dim: int
    num_key_value_groups: int  # the heads in a group
    q_proj: Projection
    k_proj: Projection
    v_proj: Projection
    o_proj: Projection


class Decoder(Protocol):
    """The module that runs a text model's layers in turn."""

    config: Config
    layers: nn.ModuleList
    dtype: torch.dtype
    training: bool

    def __call__(self, **kwargs: Any) -> Any: ...

    def __getattr__(self, name: str) -> Any: ...


class Cache(Protocol):
    layers: list[Any]

    def update(self, keys: Tensor, values: Tensor, layer: int, /, **kwargs: Any) -> tuple[Tensor, Tensor]: ...

    def __getattr__(self, name: str) -> Any: ...


class LanguageModel(Protocol):
    config: Config
    device: torch.device

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def __getattr__(self, name: str) -> Any: ...


class Tokenizer(Protocol):
    bos_token_id: int | None
    eos_token: str | None
    chat_template: str | None

    def __call__(self, text: str, **options: Any) -> Any: ...

    def __getattr__(self, name: str) -> Any: ...

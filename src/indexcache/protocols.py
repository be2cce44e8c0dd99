"""Names for the transformers objects that we use, and for tensors in modules that must not import torch.

The first are aliases of Any, and only tell a reader what is meant. Each family's config, modules and cache have
attributes of their own, which transformers sets at run time and does not declare, so no type checker knows them.
"""

from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor as Tensor

    from indexcache.attention.chunks import Tokens as Tokens
else:
    Tensor = Tokens = Any

Config: TypeAlias = Any
Cache: TypeAlias = Any
Tokenizer: TypeAlias = Any
LanguageModel: TypeAlias = Any
Decoder: TypeAlias = Any  # the module that runs a text model's layers in turn
IndexerModule: TypeAlias = Any
AttentionModule: TypeAlias = Any
LatentModule: TypeAlias = Any  # multi-head latent attention
GroupedModule: TypeAlias = Any  # grouped-query attention

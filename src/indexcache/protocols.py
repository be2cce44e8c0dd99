"""Names for the transformers objects that we use.

They are aliases of Any, and only tell a reader what is meant. Each family's config, modules and cache have attributes
of their own, which transformers sets at run time and does not declare, so a type checker could not check their use.
"""

from typing import Any, TypeAlias

Config: TypeAlias = Any
Cache: TypeAlias = Any
Tokenizer: TypeAlias = Any
LanguageModel: TypeAlias = Any
Decoder: TypeAlias = Any  # the module that runs a text model's layers in turn
IndexerModule: TypeAlias = Any
AttentionModule: TypeAlias = Any
LatentModule: TypeAlias = Any  # multi-head latent attention
GroupedModule: TypeAlias = Any  # grouped-query attention

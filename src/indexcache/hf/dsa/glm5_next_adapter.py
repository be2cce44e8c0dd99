"""The adapter for GLM-5-Next, each of whose indexer keys is a learnt pool of a group of tokens."""

import torch
from torch import Tensor
from torch.nn import functional

from indexcache.attention.chunks import Tokens
from indexcache.attention.indexing import spread_outliers
from indexcache.attention.plan import Options
from indexcache.attention.positions import Positions
from indexcache.hf import index_cache
from indexcache.hf.dsa.base_adapter import stock_code
from indexcache.hf.dsa.latent_adapter import LatentAdapter
from indexcache.protocols import Cache, IndexerModule


class Glm5NextAdapter(LatentAdapter):
    def all_index_keys(
        self,
        indexer: IndexerModule,
        tokens: Tokens,
        counts: Tensor,
        positions: Positions,
        cache: Cache | None,
        options: Options,
    ) -> Tensor:
        hidden, layer, size = tokens.hidden, indexer.layer_idx, indexer.index_kpool
        token_keys = indexer.k_norm(indexer.wk(hidden))
        token_logits = functional.linear(hidden, indexer.index_kpool_compress_gate)
        groups, tail = stock_code(indexer).prepare_compression_groups(
            torch.cat([token_keys, token_logits], -1), counts, size, tail=index_cache.tail(cache, layer)
        )
        members, logits = groups.chunk(2, -1)
        shares = (logits.float() + indexer.index_kpool_compress_ape.float()).softmax(2)
        keys = spread_outliers((shares.to(members.dtype) * members).sum(2), options.int8)
        length = hidden.shape[1]
        return index_cache.append(
            cache, layer, keys, counts, length, int8=options.int8, tokens_per_key=size, tail=tail, groups=groups
        )

    def selects_tail(self, indexer: IndexerModule) -> bool:
        return indexer.index_kpool_always_select_tail

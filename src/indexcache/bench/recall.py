"""How many of the exact indices each quantised indexer keeps, on a real model's activations."""

from collections import defaultdict
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from indexcache import ops
from indexcache.attention.hooks import Hook
from indexcache.attention.indexing import Indexing, spread_outliers
from indexcache.bench.demo_race import converted
from indexcache.bench.timing import Case, Result, Setting
from indexcache.cache.formats import FORMATS
from indexcache.checkpoint import pretrained
from indexcache.hf.installation import installation_of
from indexcache.hf.patch import patch
from indexcache.sample import DEMO_MODEL, sample_text


def cases(setting: Setting) -> list[Case]:
    return [partial(_measure, setting)]


@torch.no_grad()
def _measure(setting: Setting) -> list[Result]:
    folder = str(converted(DEMO_MODEL))
    model = pretrained.load_model(folder, setting.dtype).to(setting.device)
    length = 8 * model.config.index_topk
    tokens = pretrained.load_tokenizer(folder, model.config)(sample_text()[: 16 * length], verbose=False).input_ids

    patch(model)
    recall = _Recall()
    with installation_of(model).hooked(lambda arguments: recall):
        model.model(torch.tensor([tokens[:length]], device=setting.device), use_cache=False)
    figures = {name: float(torch.cat(hits).float().mean()) for name, hits in recall.hits.items()}
    return [Result("recall, queries and keys both quantised", f"{length} tokens, k={length // 8}", figures=figures)]


class _Recall(Hook):
    """Selects again in each format, and notes which of those indices the exact selection has too."""

    def __init__(self) -> None:
        self.hits: dict[str, list[Tensor]] = defaultdict(list)

    def select(self, indexing: Indexing) -> Tensor:
        exact, keys, top_k = indexing.run(), indexing.keys, indexing.top_k
        span = slice(top_k, exact.shape[1])  # the queries that have a choice
        query = indexing.queries(span)
        is_exact = torch.zeros((*query.q.shape[:2], keys.shape[1]), dtype=torch.bool, device=keys.device)
        is_exact.scatter_(-1, exact[:, span].long(), True)

        padded = [functional.pad(x, (0, -x.shape[-1] % 32)) for x in (query.q, keys)]
        rotated = [spread_outliers(x, int8=True) for x in (query.q, keys)]
        for suffix, pair in (("", padded), (", rotated", rotated)):
            for name in ("int8", "fp8", "mxfp4"):
                q, k = pair if name == "int8" else (_rounded(x, name) for x in pair)
                found = ops.select(q, k, query.weights, top_k, ends=indexing.ends[:, span], int8=name == "int8")
                self.hits[name + suffix].append(is_exact.gather(-1, found.long()).flatten())
        return exact


def _rounded(x: Tensor, format: str) -> Tensor:
    return FORMATS[format].decode(*FORMATS[format].encode(x.float(), True))

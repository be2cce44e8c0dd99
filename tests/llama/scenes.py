"""What users do to a cache. Each scene returns logits at contexts well above k.

As a program, it plays every scene on a model that is named after its architecture: scenes.py MODEL CACHE_TYPE.
"""

import sys
from pathlib import Path

import llama_cpp as llama
import numpy as np

from indexcache.bench.models.llama_context import GgufContext
from indexcache.bench.models.random_gguf import VOCABULARY

CACHE_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=count).tolist()


def prompt(context):
    """Longer than a batch, and than the 256 cells by which a graph grows."""
    return [context.decode(tokens(300), logits=300), *(context.decode([token]) for token in tokens(4, 1))]


def several_sequences(context):
    """They take turns, so that their cells are interleaved if they share a cache."""
    logits = [context.decode(tokens(40, turn), [turn % 3] * 40, logits=40) for turn in range(9)]
    return [
        *logits,
        context.decode(tokens(3), [2, 0, 1], logits=3),
        context.decode(tokens(12), [0, 1, 2] * 4, logits=12),
    ]


def reused_cells(context):
    """A sequence grows into the cells of one that was removed, which lie before its own."""
    context.decode(tokens(330), [1] * 330)
    context.decode(tokens(150, 1))
    context.crop(0, 1)
    return [context.decode(tokens(120, 2), logits=120), context.decode([1])]


def shared_prefix(context):
    context.decode(tokens(150))
    llama.llama_memory_seq_cp(context.memory, 0, 1, -1, -1)
    return [context.decode(tokens(40, 1), [0] * 20 + [1] * 20, logits=40)]


def restored(context):
    context.decode(tokens(60, 1), [1] * 60)
    context.decode(tokens(150))
    state = context.save()
    llama.llama_memory_clear(context.memory, True)
    context.restore(state, 2)
    return [context.decode(tokens(20, 2), [2] * 20, logits=20)]


def speculative(context):
    """Five drafted tokens are checked at once, and the last three rejected."""
    context.decode(tokens(150))
    logits = []
    for round in range(4):
        logits.append(context.decode(tokens(5, round), logits=5))
        context.crop(context.length() - 3)
    return logits


def shifted(context):
    context.decode(tokens(200))
    assert llama.llama_memory_seq_rm(context.memory, 0, 10, 70)
    llama.llama_memory_seq_add(context.memory, 0, 70, -1, -60)
    return [context.decode(tokens(80, 1), logits=80), context.decode([1])]


SCENES = (prompt, several_sequences, reused_cells, shared_prefix, restored, speculative, shifted)


def scenes_for(architecture):
    """llama.cpp cannot shift compressed keys, or those of Qwen's RoPE."""
    return SCENES[:-1] if architecture in ("deepseek4", "qwen4exp") else SCENES


def play(scene, path, cache="f16", threads=2, **parameters):
    kind = CACHE_TYPES[cache]
    defaults = {"n_ctx": 512, "n_ubatch": 128, "n_seq_max": 3, "n_rs_seq": 4, "kv_unified": True}
    with GgufContext(path, threads, type_k=kind, type_v=kind, **defaults | parameters) as context:
        return np.concatenate(scene(context))


def draft(path, count=60):
    """The logits of a model's multi-token-prediction layer, which takes a hidden state with each token."""
    with GgufContext(path, n_ctx=256, ctx_type=llama.LLAMA_CONTEXT_TYPE_MTP) as context:
        states = np.random.default_rng(0).standard_normal((count, llama.llama_model_n_embd_out(context.model)), "f4")
        batch = llama.llama_batch_ext_init(context.pointer)
        for i, (token, state) in enumerate(zip(tokens(count), states, strict=True)):
            llama.llama_batch_ext_add_token(batch, 0, token)
            llama.llama_batch_ext_set_pos(batch, i, (llama.llama_pos * 4)(i, i, i, 0))
            llama.llama_batch_ext_set_embd_state(
                batch, i, llama.llama_embd(np.ctypeslib.as_ctypes(state), 1, len(state))
            )
        llama.llama_batch_ext_set_output_logits(batch, count - 1, True)
        assert llama.llama_process(context.pointer, llama.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        llama.llama_batch_ext_free(batch)
        return np.ctypeslib.as_array(llama.llama_get_logits(context.pointer), (1, VOCABULARY)).copy()


def errors(ours, stock):
    """Each row's distance from stock's, as a share of its length."""
    return np.linalg.norm(ours - stock, axis=1) / np.linalg.norm(stock, axis=1)


def assert_same_but_for_ties(ours_and_stock):
    """Every row must agree on one of four prompts, whose logits `ours_and_stock` gives from a seed. Returns its errors.

    After a first layer, rounding swaps two keys whose scores all but tie in about one prompt of fifteen, and later rows
    inherit the change. Which prompts those are depends on the CPU.
    """
    for seed in range(4):
        rows = errors(*ours_and_stock(seed))
        if rows.max() < 1e-3:
            break
    assert rows.max() < 1e-3
    return rows


if __name__ == "__main__":
    path, cache = Path(sys.argv[1]), sys.argv[2]
    assert all(np.isfinite(play(scene, path, cache)).all() for scene in scenes_for(path.stem))

"""A llama.cpp model and context, driven through llama-cpp-python's bindings of its C interface."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np

_ignore = llama.llama_log_callback(lambda level, text, argument: None)
_describe_op = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)(("ggml_op_desc", llama.llama_cpp._lib))


def op_of(node: ctypes.c_void_p) -> str:
    """The name of the op of a node that an eval callback is given."""
    return _describe_op(node).decode()


class GgufContext:
    """`parameters` are fields of llama_context_params. Flash attention is at llama.cpp's default, which is on."""

    def __init__(self, path: Path, threads: int = 1, repack: bool = True, **parameters: Any) -> None:
        llama.llama_log_set(_ignore, None)
        llama.llama_backend_init()
        loading = llama.llama_model_default_params()
        loading.use_extra_bufts = repack
        loading.load_mtp = parameters.get("ctx_type") == llama.LLAMA_CONTEXT_TYPE_MTP
        self.model = llama.llama_model_load_from_file(bytes(path), loading)
        settings = llama.llama_context_default_params()
        for name, value in {"n_threads": threads, "n_threads_batch": threads, **parameters}.items():
            setattr(settings, name, value)
        self.pointer = self.model and llama.llama_init_from_model(self.model, settings)
        if not self.pointer:
            raise RuntimeError(f"llama.cpp cannot run {path}")
        self.memory = llama.llama_get_memory(self.pointer)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))

    def __enter__(self) -> "GgufContext":
        return self

    def __exit__(self, *error: object) -> None:
        llama.llama_free(self.pointer)
        llama.llama_model_free(self.model)

    def decode(self, tokens: Sequence[int], sequences: Sequence[int] | None = None, logits: int = 1) -> Any:
        """Adds each token to the end of its sequence, by default the first. Returns the last tokens' logits."""
        sequences = sequences or [0] * len(tokens)
        ends = {sequence: self.length(sequence) for sequence in set(sequences)}
        batch = llama.llama_batch_init(len(tokens), 0, 1)
        batch.n_tokens = len(tokens)
        for i, (token, sequence) in enumerate(zip(tokens, sequences, strict=True)):
            batch.token[i], batch.pos[i], batch.logits[i] = token, ends[sequence], i >= len(tokens) - logits
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
            ends[sequence] += 1
        status = llama.llama_decode(self.pointer, batch)
        llama.llama_batch_free(batch)
        if status:
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(llama.llama_get_logits(self.pointer), (logits, self._vocabulary)).copy()

    def length(self, sequence: int = 0) -> int:
        return llama.llama_memory_seq_pos_max(self.memory, sequence) + 1

    def crop(self, length: int, sequence: int = 0) -> None:
        if not llama.llama_memory_seq_rm(self.memory, sequence, length, -1):
            raise RuntimeError("llama.cpp cannot crop this model's cache")

    def save(self, sequence: int = 0) -> Any:
        state = (ctypes.c_uint8 * llama.llama_state_seq_get_size(self.pointer, sequence))()
        llama.llama_state_seq_get_data(self.pointer, state, len(state), sequence)
        return state

    def restore(self, state: Any, sequence: int = 0) -> None:
        if not llama.llama_state_seq_set_data(self.pointer, state, len(state), sequence):
            raise RuntimeError("llama.cpp cannot restore this state")

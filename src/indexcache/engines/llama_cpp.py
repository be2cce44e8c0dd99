"""Our kernels and IndexCache inside an unmodified llama.cpp, through the plug-in in csrc/ggml. Imports no torch."""

import ctypes
import functools
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import indexcache
from indexcache.files import require_library
from indexcache.pattern import Pattern
from indexcache.pattern.gguf_file import GgufModel
from indexcache.pattern.letters import check_count, uniform
from indexcache.search_result import SearchResult, named_search

__all__ = ["Handle", "patch"]

_FILE = "libindexcache-ggml.so"
_KERNELS = ("select", "sparse_attention")  # Kernel in csrc/ggml/settings.h
_MAX_COUNT = 2**31 - 1

PatternLike = str | Pattern | SearchResult | os.PathLike[str]


def patch(pattern: PatternLike | None = None, *, top_k: int | None = None, freq: int | None = None) -> "Handle":
    """Serves the llama-cpp-python contexts that are made from now on. They need `flash_attn=True`.

    `pattern` is letters, or a search or its file, which also gives its `top_k`. `freq` keeps every Nth indexer instead.
    The defaults are the GGUF's. A DSA model that cannot take the pattern raises ValueError when its context is made.
    """
    options = PlugInOptions.of(pattern, freq, top_k)
    require_library("llama_cpp", "llama_cpp.patch", "'indexcache[llama-cpp]'")
    from llama_cpp import llama_cpp

    if reason := _plug_in().indexcache_ggml_attach(llama_cpp._lib._handle):
        warnings.warn(reason.decode(), RuntimeWarning, stacklevel=2)
    _check_new_contexts()
    return Handle(options)


class Handle:
    """What `patch` returns. As a context manager, it removes itself at the end."""

    _latest: "Handle | None" = None

    def __init__(self, options: "PlugInOptions") -> None:
        self._options = options
        self._settings = _plug_in().indexcache_ggml_start(options.letters.encode(), options.freq, options.top_k)
        Handle._latest = self

    @property
    def calls(self) -> dict[str, int]:
        """How often each kernel has run, in all of this handle's contexts."""
        return {name: _plug_in().indexcache_ggml_calls(self._settings, i) for i, name in enumerate(_KERNELS)}

    def remove(self) -> None:
        """Gives its contexts, and those made later, back to stock llama.cpp. Their caches stay valid."""
        _plug_in().indexcache_ggml_stop(self._settings)
        if Handle._latest is self:
            Handle._latest = None

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


@dataclass(frozen=True)
class PlugInOptions:
    """What the plug-in is asked for. Nothing and zero stand for the model's own."""

    letters: str
    freq: int
    top_k: int

    @classmethod
    def of(cls, pattern: PatternLike | None, freq: int | None, top_k: int | None) -> "PlugInOptions":
        if pattern is not None and freq is not None:
            raise ValueError("give a pattern or freq, but not both")
        if search := pattern if isinstance(pattern, SearchResult) else named_search(pattern):
            pattern, top_k = search.pattern, search.identity.get("k") if top_k is None else top_k
        return cls(
            "" if pattern is None else str(Pattern(pattern)),  # type: ignore[arg-type]
            0 if freq is None else check_count("freq", freq, minimum=1, maximum=_MAX_COUNT),
            0 if top_k is None else check_count("top_k", top_k, minimum=1, maximum=_MAX_COUNT),
        )

    def check(self, gguf: str) -> None:
        """Raises if the model cannot take the pattern. The plug-in would, but only once the weights are loaded."""
        if not (self.letters or self.freq):
            return
        try:
            model = GgufModel.read(gguf)
        except ValueError:  # llama.cpp knows types that the gguf package does not, and reports a broken file itself
            return
        if model.stored:
            model.require_served(self.letters_for(model))

    def letters_for(self, model: GgufModel) -> str:
        """As `Settings::choose`: a frequency counts from the end of a file's own first run of Full layers."""
        if not self.freq:
            return self.letters or model.stored
        return uniform(len(model.stored), self.freq, offset=max(model.stored.find("S"), 2))

    def variables(self) -> dict[str, str]:
        """The environment from which the plug-in reads them in another program."""
        values = {"PATTERN": self.letters, "FREQ": self.freq, "TOP_K": self.top_k}
        return {f"INDEXCACHE_LLAMA_{name}": str(value) for name, value in values.items() if value}


def plug_in_path() -> Path:
    # An editable install keeps built files in a second folder of the package.
    for folder in indexcache.__path__:
        if (path := Path(folder, _FILE)).exists():
            return path
    raise RuntimeError(f"{_FILE} was not built; reinstall indexcache with GCC or Clang")


@functools.cache
def _plug_in() -> ctypes.CDLL:
    """The functions at the end of csrc/ggml/plug_in.cpp."""
    library = ctypes.CDLL(str(plug_in_path()))
    pointer, integer, text = ctypes.c_void_p, ctypes.c_int64, ctypes.c_char_p
    for name, result, parameters in (
        ("attach", text, [pointer]),
        ("start", pointer, [text, integer, integer]),
        ("stop", None, [pointer]),
        ("calls", integer, [pointer, integer]),
    ):
        function = getattr(library, f"indexcache_ggml_{name}")
        function.restype, function.argtypes = result, parameters
    return library


@functools.cache
def _check_new_contexts() -> None:
    """A refusal by the plug-in reaches Python only as a failed decode, so the file is checked first."""
    from llama_cpp._internals import LlamaContext

    stock = LlamaContext.__init__

    @functools.wraps(stock)
    def checked(context: Any, *, model: Any, **keywords: Any) -> None:
        stock(context, model=model, **keywords)
        if Handle._latest:
            Handle._latest._options.check(model.path_model)

    LlamaContext.__init__ = checked

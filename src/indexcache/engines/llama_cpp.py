"""Our kernels and IndexCache inside an unmodified llama.cpp, through the plug-in in csrc/ggml. Imports no torch."""

import ctypes
import dataclasses
import functools
import os
import warnings
from pathlib import Path
from typing import Any

import indexcache
from indexcache.engines.llama_profile import profiled
from indexcache.files import require_library, user_path
from indexcache.pattern import Pattern
from indexcache.pattern.gguf_file import GgufModel
from indexcache.pattern.letters import check_count, is_auto, uniform
from indexcache.search_result import SearchResult, named_search

__all__ = ["Handle", "patch"]

_FILE = "libindexcache-ggml.so"
_KERNELS = ("select", "sparse_attention")  # Kernel in csrc/ggml/settings.h
_MAX_COUNT = 2**31 - 1

PatternLike = str | Pattern | SearchResult | os.PathLike[str]


def patch(pattern: PatternLike | None = None, *, top_k: int | None = None, freq: int | None = None) -> "Handle":
    """Serves the llama-cpp-python contexts that are made from now on. They need `flash_attn=True`.

    `pattern` is letters, or a search or its file, which also gives its `top_k`. It may be "auto", which profiles each
    GGUF once, or the folder or Hub name of the model that the GGUF was made from, which profiles that instead. `freq`
    keeps every Nth indexer. A DSA model that cannot take the pattern raises ValueError when it is loaded.

    For a DSA model the defaults are the GGUF's. A dense model is left alone unless one of these is given, and is then
    **an approximation** beyond `top_k` tokens, by default 2,048.
    """
    options = PlugInOptions.of(pattern, freq, top_k)
    require_library("llama_cpp", "llama_cpp.patch", "'indexcache[llama-cpp]'")
    from llama_cpp import llama_cpp

    if reason := _plug_in().indexcache_ggml_attach(llama_cpp._lib._handle):
        warnings.warn(reason.decode(), RuntimeWarning, stacklevel=2)
    _watch_new_models()
    return Handle(options)


class Handle:
    """What `patch` returns. As a context manager, it removes itself at the end."""

    _latest: "Handle | None" = None

    def __init__(self, options: "PlugInOptions") -> None:
        self._options, self._settings = options, [options.start()]
        Handle._latest = self

    @property
    def calls(self) -> dict[str, int]:
        """How often each kernel has run, in all of this handle's contexts."""
        calls = _plug_in().indexcache_ggml_calls
        return {name: sum(calls(x, i) for x in self._settings) for i, name in enumerate(_KERNELS)}

    def remove(self) -> None:
        """Gives its contexts, and those made later, back to stock llama.cpp. Their caches stay valid."""
        for settings in self._settings:
            _plug_in().indexcache_ggml_stop(settings)
        if Handle._latest is self:
            Handle._latest = None

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def _meet(self, gguf: str) -> None:
        options = self._options.for_model(gguf)
        if options != self._options:
            self._settings.append(options.start())


@dataclasses.dataclass(frozen=True)
class PlugInOptions:
    """What the plug-in is asked for. Nothing and zero stand for the model's own."""

    letters: str
    freq: int
    top_k: int
    original: str = ""  # the model to profile for the letters, or "auto" for the GGUF itself

    @classmethod
    def of(cls, pattern: PatternLike | None, freq: int | None, top_k: int | None) -> "PlugInOptions":
        if pattern is not None and freq is not None:
            raise ValueError("give a pattern or freq, but not both")
        original = ""
        if is_auto(pattern) or _names_a_model(pattern):
            original, pattern = str(pattern), None
        elif search := pattern if isinstance(pattern, SearchResult) else named_search(pattern):
            pattern, top_k = search.pattern, search.identity.get("k") if top_k is None else top_k
        return cls(
            "" if pattern is None else str(Pattern(pattern)),  # type: ignore[arg-type]
            0 if freq is None else check_count("freq", freq, minimum=1, maximum=_MAX_COUNT),
            0 if top_k is None else check_count("top_k", top_k, minimum=1, maximum=_MAX_COUNT),
            original,
        )

    def for_model(self, gguf: str | None) -> "PlugInOptions":
        """With a profile's letters. A pattern that does not fit is refused, as the plug-in would only do later."""
        if self.original:
            if not (source := gguf if is_auto(self.original) else self.original):
                raise ValueError("the pattern auto needs a GGUF after -m; or give the original model's name")
            return PlugInOptions(profiled(source), 0, self.top_k).for_model(gguf)
        if gguf is None or not (self.letters or self.freq):
            return self
        try:
            model = GgufModel.read(gguf)
        except ValueError:  # llama.cpp knows types that the gguf package does not, and reports a broken file itself
            return self
        if model.stored:
            model.require_served(self.letters_for(model))
        return self

    def start(self) -> int:
        """Makes these the settings of the contexts to come, and returns the plug-in's pointer to them."""
        return _plug_in().indexcache_ggml_start(self.letters.encode(), self.freq, self.top_k)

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


def _names_a_model(pattern: object) -> bool:
    if not isinstance(pattern, str | os.PathLike):
        return False
    path = user_path(pattern)
    is_on_hub = isinstance(pattern, str) and "/" in pattern and path.suffix.lower() != ".json" and not path.exists()
    return is_on_hub or (path / "config.json").is_file()


@functools.cache
def _watch_new_models() -> None:
    """A profile needs the file, and a refusal by the plug-in would reach Python only as a failed decode."""
    from llama_cpp._internals import LlamaModel

    stock = LlamaModel.__init__

    @functools.wraps(stock)
    def load(model: Any, **keywords: Any) -> None:
        stock(model, **keywords)
        if Handle._latest:
            Handle._latest._meet(model.path_model)

    LlamaModel.__init__ = load

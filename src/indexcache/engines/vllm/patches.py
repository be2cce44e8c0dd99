"""Every change to vLLM's internals, each with its reason. None has an effect on another model."""

import contextlib
import functools
import importlib.util
import re
from collections.abc import Callable, Iterator
from typing import Any

from indexcache.engines.vllm import MODELS, logger, settings


def apply(platform: Any) -> None:
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    # vLLM's checks of these models are bare assertions, and its defaults are for its own kernels.
    for architecture in MODELS:
        MODELS_CONFIG_MAP.pop(architecture, None)
    _before_vllm_checks(_configure)
    _keep_the_scheduler(type(platform))
    _choose_the_back_end()


def warn_of_our_models(message: str) -> None:
    """On a release whose internals are unknown, the plugin speaks only if it sees a model that it would serve."""

    def warn(config: Any) -> None:
        with contextlib.suppress(AttributeError):
            if _is_ours(config) and not getattr(config.model_config, "config_updated", False):
                logger.warning(message)

    with contextlib.suppress(ImportError, AttributeError):
        _before_vllm_checks(warn)


@contextlib.contextmanager
def building_with(**builders: Callable[..., Any]) -> Iterator[None]:
    """The DeepSeek layer names the classes of its parts itself, so the names change while one of ours is built."""
    from vllm.model_executor.models import deepseek_v2

    stock = {name: getattr(deepseek_v2, name) for name in builders}
    vars(deepseek_v2).update({name: _as_class(build) for name, build in builders.items()})
    try:
        yield
    finally:
        vars(deepseek_v2).update(stock)


@functools.cache
def allocate_receive_buffers() -> None:
    """Under the V1 runner, a later pipeline stage gets its buffers from a warm-up, which an eager CPU worker skips."""
    if importlib.util.find_spec("vllm.v1.worker.cpu_model_runner") is None:
        return
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    stock = CPUModelRunner.sync_and_gather_intermediate_tensors

    def sync_and_gather(runner: Any, *args: Any, **kwargs: Any) -> Any:
        if runner.intermediate_tensors is None and _is_ours(runner.vllm_config):
            make = runner.model.make_empty_intermediate_tensors
            runner.intermediate_tensors = make(runner.max_num_tokens, runner.model_config.dtype, runner.device)
        return stock(runner, *args, **kwargs)

    CPUModelRunner.sync_and_gather_intermediate_tensors = sync_and_gather


def _configure(config: Any) -> None:
    if not _is_ours(config):
        return
    from vllm.config import CompilationMode, CUDAGraphMode

    settings.check(config)
    model = config.model_config
    if not settings.is_dsa(config):
        top_k, pattern = settings.dense_options(model.hf_config).top_k, settings.pattern(config)
        logger.info("indexcache attends to %s keys in this dense model, with the pattern %s.", top_k, pattern)
        if config.parallel_config.pipeline_parallel_size > 1:
            logger.info("The first such layer of each pipeline stage selects for itself, whatever its letter.")
        if config.device_config.device_type != "cpu":
            logger.warning("Sparse attention in a dense model has shown a gain only on CPUs, so time both.")
        return
    draft = getattr(config.speculative_config, "draft_model_config", None)
    for each in (model, draft) if draft is not None and draft.architecture in MODELS else (model,):
        _state_the_router(each.hf_config)
        if settings.uses_our_layers(config):
            each.quantization = None  # or vLLM would look for a kernel of its own
    # Our attention reads each step's metadata in Python.
    model.enforce_eager = True
    config.compilation_config.mode = CompilationMode.NONE
    config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE


@functools.cache
def _choose_the_back_end() -> None:
    """vLLM chooses one back end for all of a dense model's layers, and ours is only for those that have a letter."""
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers.attention import Attention

    stock = Attention.__init__

    @functools.wraps(stock)
    def build(layer: Any, *args: Any, **kwargs: Any) -> None:
        config = get_current_vllm_config()
        if settings.is_dense(config):
            kwargs |= _for_dense_layer(config, kwargs)
        stock(layer, *args, **kwargs)

    Attention.__init__ = build


def _for_dense_layer(config: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments to add to those of `Attention`."""
    from indexcache.engines.vllm.dense_attention import DenseBackend

    name = given.get("prefix", "")
    if (number := re.search(r"(?:^|\.)(\d+)\.", name)) is None:
        raise ValueError(f"the attention layer {name!r} has no number, so a pattern cannot reach it")
    if (letter := settings.dense_letters(config).get(int(number[1]))) is None:
        return {}
    if given.get("attn_backend") is not None:
        raise ValueError(f"{name} has an attention back end of its own, so it cannot select")
    if config.device_config.device_type == "cpu":
        allocate_receive_buffers()
    return {"attn_backend": DenseBackend, "is_full": letter == "F"}


def _state_the_router(config: Any) -> None:
    """transformers saves no keys for these models' one kind of router, and vLLM's defaults are silently another."""
    for key, value in settings.ROUTER.items():
        if not hasattr(config, key):
            setattr(config, key, value)


def _before_vllm_checks(step: Callable[[Any], None]) -> None:
    from vllm.config import VllmConfig

    stock = VllmConfig.try_verify_and_update_config

    def try_verify_and_update_config(config: Any) -> None:
        step(config)
        stock(config)

    VllmConfig.try_verify_and_update_config = try_verify_and_update_config


def _keep_the_scheduler(platform: Any) -> None:
    """For the sake of its own latent attention, a CPU without AMX turns chunked prefill and prefix caching off."""
    stock = platform.check_and_update_config

    def check_and_update_config(cls: Any, config: Any) -> None:
        if not settings.is_dsa(config):
            return stock(config)
        scheduler, cache = config.scheduler_config, config.cache_config
        kept = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
        block_size = cache.block_size if cache.user_specified_block_size else 64
        stock(config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = kept
        cache.block_size = block_size
        logger.info("indexcache serves this model, with chunked prefill %s and prefix caching %s.", kept[0], kept[2])

    platform.check_and_update_config = classmethod(check_and_update_config)


def _as_class(build: Callable[..., Any]) -> type:
    """vLLM also passes these names to `isinstance`, to find its own modules, and must not take ours for them."""
    return type("Builder", (), {"__new__": lambda cls, *args, **kwargs: build(*args, **kwargs)})


def _is_ours(config: Any) -> bool:
    return settings.is_dsa(config) or settings.is_dense(config)

"""The vLLM plugin. vLLM calls `register` in each of its processes; docs/reference/vllm.md says what it then does."""

import logging
import os
from typing import Any

from packaging.specifiers import SpecifierSet

SWITCH = "INDEXCACHE_VLLM"
TESTED = ("0.32", "0.35", "0.36")
# vLLM's names for the DSA models, and the classes in models.py that replace its own.
MODELS = {
    "GlmMoeDsaForCausalLM": "SparseForCausalLM",
    "DeepseekV32ForCausalLM": "SparseForCausalLM",
    "DeepseekV32MTPModel": "SparseMTP",
}

logger = logging.getLogger("vllm.indexcache")


def register() -> None:
    import vllm
    from vllm.platforms import current_platform

    if reason := refusal(current_platform):
        logger.debug("indexcache leaves all models to vLLM: %s", reason)
        return
    from indexcache.engines.vllm import patches

    is_tested = any(SpecifierSet(f"=={x}.*", prereleases=True).contains(vllm.__version__) for x in TESTED)
    if not is_tested and _mode() != "untested":
        patches.warn_of_our_models(
            f"indexcache is tested with vLLM {', '.join(TESTED)}, not {vllm.__version__}, so it leaves this model "
            f"to vLLM. Set {SWITCH}=untested to try it, or off to silence this."
        )
        return
    patches.apply(current_platform)
    for architecture, name in MODELS.items():
        vllm.ModelRegistry.register_model(architecture, f"{__name__}.models:{name}")


def refusal(platform: Any) -> str | None:
    """Why the plugin has nothing to do on one of vLLM's platforms. It asks nothing of a GPU without leave."""
    mode = _mode()
    if mode in ("off", "0"):
        return f"it is switched off by {SWITCH}"
    if platform.is_cpu():
        return None
    if mode == "cpu":
        return f"its GPU path has not yet run on a GPU; set {SWITCH}=gpu to try it on Ampere or Ada"
    capability = platform.get_device_capability() if platform.is_cuda() else None
    if capability is None or capability.major != 8:
        return "it serves only CPUs, and Ampere and Ada GPUs, for which vLLM has no sparse kernels"
    return None


def _mode() -> str:
    mode = os.environ.get(SWITCH, "").strip().lower() or "cpu"
    if mode not in ("cpu", "gpu", "untested", "off", "0"):
        raise ValueError(f"{SWITCH} must be cpu, gpu, untested or off, not {mode!r}")
    return mode

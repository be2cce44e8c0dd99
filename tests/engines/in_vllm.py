"""Runs in vLLM's environment: starts an engine for each job in turn, scores and continues prompts, and notes what ran.

python in_vllm.py JOBS.json RESULTS.json

Importing vLLM takes longer than starting a tiny engine, so one process serves many jobs. With RANK and WORLD_SIZE set,
it is one of several, which make up each engine together.
"""

import collections
import contextlib
import gc
import itertools
import json
import os
import sys
import time
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import load_file

from indexcache import backends
from indexcache.backends import native
from indexcache.cache.weights import QuantizedWeight


def stand_in_for_a_cpu_build():
    """vLLM's V2 runner wants triton-cpu, which has no wheel, so its kernels run under Triton's interpreter."""
    import triton.backends

    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # with which vLLM asks Triton for no driver
    with mock.patch.dict(triton.backends.backends, cpu=SimpleNamespace(driver=None)):
        import vllm.triton_utils
    assert vllm.triton_utils.HAS_TRITON
    if not hasattr(torch.ops._C, "init_cpu_memory_env"):  # a release that has no CPU wheel; this only binds memory
        torch.ops._C.init_cpu_memory_env = lambda nodes: None


def spare_processes_and_cores(folder):
    """Ranks meet in a file and sleep while they wait, and a model's class is inspected without importing vLLM again."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.models import registry
    from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

    registry._run_in_subprocess = lambda inspect: inspect()
    if "RANK" in os.environ:
        rank, meetings = int(os.environ["RANK"]), (f"file://{folder}/meeting-{n}" for n in itertools.count())
        ExecutorWithExternalLauncher._distributed_args = lambda self: (next(meetings), rank, rank)
        CpuCommunicator._all_group_ranks_share_shm_group_name = lambda self: False


@contextlib.contextmanager
def counting_calls(on_triton):
    calls, call = collections.Counter(), native.call
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(native, "call", lambda name, x: (calls.update([name]), call(name, x))))
        if on_triton:  # as on a GPU, but for the interpreter
            choose = backends.automatic

            def automatic(device, work):
                if {"linear", "layer"} & set(work.steps):
                    return choose(device, work)
                calls.update(["triton"])
                return "triton"

            stack.enter_context(mock.patch.object(backends, "automatic", automatic))
        yield calls


def answer(llm, job):
    from vllm import SamplingParams

    def chosen(entries):
        return [next(iter(entry.values())).logprob for entry in entries]

    prompts, greedy = [{"prompt_token_ids": ids} for ids in job["prompts"]], {"temperature": 0, "ignore_eos": True}
    logprobs = [[] for _ in prompts]
    if job["scores_prompts"]:
        scored = llm.generate(prompts, SamplingParams(**greedy, max_tokens=1, prompt_logprobs=0), use_tqdm=False)
        logprobs = [chosen(x.prompt_logprobs[1:]) for x in scored]
    sampling = SamplingParams(**greedy, max_tokens=job["new_tokens"], logprobs=0)
    continued = llm.generate(prompts, sampling, use_tqdm=False)
    return {
        "logprobs": [old + chosen(x.outputs[0].logprobs) for old, x in zip(logprobs, continued, strict=True)],
        "tokens": [list(x.outputs[0].token_ids) for x in continued],
        "cached": [x.num_cached_tokens for x in continued],
    }


def update(llm, how, folder):
    def one_at_a_time(model):
        for file in sorted(Path(folder).glob("*.safetensors"), reverse=True):
            for named in load_file(file).items():
                model.load_weights([named])

    if how == "load_weights":
        llm.apply_model(one_at_a_time)
    else:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    llm.reset_prefix_cache()


def describe(worker):
    model = worker.get_model()
    stored = model._common.weights._by_name.values() if hasattr(model, "_common") else ()
    weights = [getattr(module, "weight", None) for module in stored]
    return {
        "model": type(model).__name__,
        "is_compiled": any(getattr(module, "compiled", False) for module in model.modules()),
        "is_v2": ".gpu.model_runner" in str(type(worker.model_runner).__mro__),
        "code_bytes": sum(x.codes.untyped_storage().nbytes() for x in weights if isinstance(x, QuantizedWeight)),
    }


def run(job, result):
    """Fills `result`, so that what came before an error is kept."""
    import vllm

    with counting_calls(job["on_triton"]) as calls:
        llm = vllm.LLM(**job["options"], disable_log_stats=False)
        try:
            calls.clear()
            result |= answer(llm, job) | {"calls": dict(calls), "release": vllm.__version__, "updated": []}
            counters = {x.name: x.value for x in llm.get_metrics() if hasattr(x, "value")}
            result["drafts"] = counters.get("vllm:spec_decode_num_draft_tokens", 0)
            result["preemptions"] = counters["vllm:num_preemptions"]
            if job["options"].get("distributed_executor_backend") != "mp":
                result |= llm.collective_rpc(describe)[0]
            for how, folder in job["updates"]:
                update(llm, how, folder)
                result["updated"].append(answer(llm, job))
        finally:
            llm.llm_engine.engine_core.shutdown()


def main(jobs_path, results_path):
    gc.disable()  # vLLM's collections take longer than a tiny engine's work
    gc.collect = lambda *generation: 0
    if os.environ.get("TRITON_INTERPRET"):
        stand_in_for_a_cpu_build()
    from vllm.distributed import cleanup_dist_env_and_memory

    spare_processes_and_cores(Path(jobs_path).parent)
    results = {}
    for name, job in json.loads(Path(jobs_path).read_text()).items():
        started, results[name] = time.process_time(), {}
        with mock.patch.dict(os.environ, job["environment"]):
            try:
                run(job, results[name])
            except Exception as error:  # for the test of this job to judge
                traceback.print_exc()
                results[name]["error"] = f"{type(error).__name__}: {error}"
        cleanup_dist_env_and_memory()
        print(f"job {name}: {time.process_time() - started:.1f} s of CPU time", file=sys.stderr)
        Path(results_path).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])

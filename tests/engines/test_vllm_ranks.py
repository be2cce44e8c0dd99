"""Tensor and pipeline parallelism in real vLLM."""

from types import SimpleNamespace

import pytest

import published
from engines import jobs, served
from engines.jobs import assert_follows, job

pytestmark = pytest.mark.vllm

KINDS = ("tensor_parallel_size", "pipeline_parallel_size")


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder, stored, twins = tmp_path_factory.mktemp("ranks"), {}, {}
    for scheme, model in served.QUANTISED.items():
        stored[scheme], twins[scheme] = served.miniature(folder / scheme, model, scheme)
    llama, todo = served.dense(folder / "llama", "llama"), {}
    for kind in KINDS:
        todo |= {f"{scheme} {kind}": job(stored[scheme], **{kind: 2}) for scheme in stored}
        todo[f"llama {kind}"] = job(llama, hf_overrides=served.SELECTING, **{kind: 2})
    todo["vllm layers"] = job(twins["fp8"], tensor_parallel_size=2, environment={"INDEXCACHE_VLLM_LAYERS": "vllm"})
    return SimpleNamespace(results=jobs.run(folder, todo, ranks=2), stored=stored, twins=twins, llama=llama)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scheme", served.QUANTISED)
def test_a_quantised_checkpoint_follows_its_twin(scheme, kind, ran):
    result, twin = ran.results[f"{scheme} {kind}"], ran.twins[scheme]
    assert_follows(result, served.stock(twin), unlike=served.stock(twin, index_topk=99))
    assert 0.4 < result["code_bytes"] / served.code_bytes(published.read(ran.stored[scheme])) < 0.75


@pytest.mark.parametrize("kind", KINDS)
def test_a_dense_model_selects_as_on_one_rank(kind, ran):
    pattern = "FFFF" if "pipeline" in kind else "FFSF"  # a stage's first layer selects for itself
    assert_follows(ran.results[f"llama {kind}"], served.patched(ran.llama, pattern), unlike=served.stock(ran.llama))


def test_vllms_own_layers_on_two_ranks(ran):
    assert_follows(ran.results["vllm layers"], served.stock(ran.twins["fp8"]))


def test_stages_that_vllm_starts_itself(tmp_path):
    stored, twin = served.miniature(tmp_path, "glm-5.2", "w4a16")
    todo = {"stages": job(stored, pipeline_parallel_size=2, distributed_executor_backend="mp")}
    assert_follows(jobs.run(tmp_path, todo)["stages"], served.stock(twin))

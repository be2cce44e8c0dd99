"""One of two ranks, which compares each way of sharding a training step with the same step in one process."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import tiny
from indexcache import patch

IDS = tiny.make_tokens()


def prepared(model, warmup=False, backend=None):
    patch(model, "FSFS", backend, indexer_loss=0.5, indexer_warmup=warmup)
    for indexer in tiny.indexers(model)[1::2]:
        indexer.requires_grad_(False)
    return model.train()


def gradients(model, ids):
    model.zero_grad()  # after its forward pass, FSDP shows other tensors as the weights
    found = tiny.gradients(model, model(ids, labels=ids).loss)
    return {
        name.removeprefix("module."): x.full_tensor() if hasattr(x, "full_tensor") else x for name, x in found.items()
    }


def compare(found, expected, tolerance=1e-3):
    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    assert any(".indexer." in name for name in found)
    errors = {name: float((found[name] - x).norm() / x.norm().clamp_min(1e-6)) for name, x in expected.items()}
    assert max(errors.values()) < tolerance, {name: error for name, error in errors.items() if error >= tolerance}


def data_parallel(rank, folder):
    expected = gradients(prepared(tiny.make_model("glm_moe_dsa")), IDS)
    model = DistributedDataParallel(prepared(tiny.make_model("glm_moe_dsa")))
    for _ in range(2):  # the second step fails if the first has left a weight without its gradient
        compare(gradients(model, IDS[rank, None]), expected)


def fully_sharded(rank, folder):
    mesh, policy = init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for only_indexers, checkpointing in ((False, False), (False, True), (True, False)):
        # FSDP gives frozen layers' inputs a gradient. Naming the back end keeps that from changing the bf16 kernels.
        model, whole = (prepared(tiny.make_model("glm_moe_dsa"), only_indexers, backend="cpu") for _ in range(2))
        for name, weight in (*model.named_parameters(), *whole.named_parameters()):
            weight.requires_grad &= ".indexer." in name or not only_indexers

        # One process rounds as FSDP does: the weights and each layer's inputs, but no buffer.
        for weight in whole.parameters():
            weight.data = weight.data.bfloat16()
        first, second = (gradients(whole, ids) for ids in IDS.split(1))
        expected = {name: (first[name].float() + second[name].float()) / 2 for name in first}

        if checkpointing:
            model.gradient_checkpointing_enable()
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        for _ in range(2):
            compare(gradients(model, IDS[rank, None]), expected)


def tensor_parallel(rank, folder):
    for family, warmup in (("glm_moe_dsa", False), ("glm_moe_dsa", True), ("hy_v4", False), ("dots3_note", False)):
        model = AutoModelForCausalLM.from_pretrained(folder / family, distributed_config=DistributedConfig(tp_size=2))
        assert hasattr(model.model.layers[0].self_attn.kv_b_proj.weight, "device_mesh")
        compare(gradients(prepared(model, warmup), IDS), gradients(prepared(tiny.make_model(family), warmup), IDS))


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    for check in (data_parallel, fully_sharded, tensor_parallel):
        check(rank, folder)
        (folder / f"{check.__name__}.{rank}.passed").touch()
    dist.barrier()
    dist.destroy_process_group()

"""One of two pipeline ranks. Each throws away the other's layers."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

import tiny
from indexcache import patch, run_layers

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
torch.set_grad_enabled(False)
model, ids = tiny.make_model("glm_moe_dsa"), tiny.make_tokens()
patch(model, "FSSS")
model.model.layers[2 - 2 * rank : 4 - 2 * rank].to("meta")
if rank == 0:
    for tensor in run_layers(model, range(2), ids):
        dist.send(tensor, 1)
else:
    hidden, indices = torch.empty(*ids.shape, 48), torch.empty(*ids.shape, tiny.TOP_K, dtype=torch.int32)
    dist.recv(hidden, 0)
    dist.recv(indices, 0)
    stage = run_layers(model, range(2, 4), ids, hidden, indices)
    save_file({"logits": model.lm_head(stage.hidden_states)}, folder / "out.safetensors")
dist.barrier()
dist.destroy_process_group()

from pathlib import Path

import pytest

import tiny
from ranks import run_two_ranks


@pytest.mark.slow
def test_ddp_fsdp_and_tensor_parallelism_give_one_processs_gradients(tmp_path):
    for family in ("glm_moe_dsa", "hy_v4", "dots3_note"):
        tiny.make_model(family).save_pretrained(tmp_path / family)
    run_two_ranks(Path(__file__).with_name("training_rank.py"), tmp_path, seconds=400)
    assert len(list(tmp_path.glob("*.passed"))) == 3 * 2

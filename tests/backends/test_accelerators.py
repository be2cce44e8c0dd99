"""What a first run on an accelerator would meet, as far as that shows without one."""

import functools
import re
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import published
import tiny
from indexcache import load, patch
from indexcache.backends import cpu
from indexcache.cache.weights import QuantizedWeight
from indexcache.hf.dense import attention_function
from indexcache.ops.quantized import QuantizedLinear

pytestmark = pytest.mark.filterwarnings("ignore:indexcache is using its slow", "ignore:.*gain only on CPUs")

IDS = tiny.make_tokens(1, 18)
OTHER_FAMILIES = [pytest.param(name, marks=pytest.mark.slow) for name in tiny.FAMILIES if name != "glm_moe_dsa"]


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


class Dispatched(TorchDispatchMode):
    """Notes torch's own ops, those inside ours included, and the dtypes of their results."""

    def __init__(self):
        super().__init__()
        self.ops, self.dtypes = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        keys = torch._C.DispatchKey
        inner = keys.CompositeExplicitAutograd if op.namespace == "indexcache" else keys.CompositeImplicitAutograd
        if op.has_kernel_for_dispatch_key(inner):
            with self:
                return op._op_dk(inner, *args, **kwargs or {})
        result = op(*args, **kwargs or {})
        self.ops.append(op)
        self.dtypes.add(getattr(result, "dtype", None))
        return result


@functools.cache
def _declarations():
    """torch's list of its ops. Unlike the dispatcher, it knows the devices that this build lacks."""
    text = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text()
    return {entry.partition("(")[0]: entry for entry in re.split(r"(?m)^- func: ", text)}


@functools.cache
def _has_kernel(name, device):
    entry = yaml.safe_load("- func: " + _declarations()[name])[0]
    keys = {key for listed in entry.get("dispatch", ()) for key in listed.split(", ")}
    if device in keys or any(key.startswith("Composite") for key in keys):
        return True
    if "structured_delegate" in entry:
        return _has_kernel(entry["structured_delegate"], device)
    return device == "CUDA" and "ufunc_inner_loop" in entry


def _without_kernels(ops):
    names = {op.name().removeprefix("aten::") for op in ops if op.namespace == "aten"}
    names = {name for name in names if not name.endswith("_for_cpu")}  # SDPA chooses another on each device
    return {(name, device) for name in names for device in ("CUDA", "MPS") if not _has_kernel(name, device)}


def _patched(model):
    patch(model, top_k=8 if model.config.model_type == "llama" else None)
    return model


def test_an_op_without_a_kernel_would_be_noticed():
    assert _without_kernels([torch.ops.aten.add.Tensor, torch.ops.aten._cudnn_rnn.default]) == {("_cudnn_rnn", "MPS")}


@pytest.mark.parametrize("name", ["llama", "glm-5.2 modelopt-mixed", *OTHER_FAMILIES])
def test_every_op_has_a_cuda_and_an_mps_kernel(name, tmp_path, monkeypatch):
    if " " in name:
        model = load(published.write(tmp_path, *name.split())[0], max_memory=0)
    else:
        model = tiny.make_model(name)
        model.set_experts_implementation("eager")  # transformers chooses another for each device
    monkeypatch.setattr(cpu, "refusal", lambda device: "it is not a CPU")
    monkeypatch.setattr(torch.Tensor, "is_mps", True, raising=False)
    _patched(model)
    with Dispatched() as seen:
        model(IDS[:, -1:], cache=model(IDS[:, :-1], use_cache=True).cache)
    assert torch.ops.aten.sort.stable in seen.ops  # which the reference's top-k takes
    assert _without_kernels(seen.ops) == set()
    assert torch.float64 not in seen.dtypes


class Waits(TorchFunctionMode):
    """Notes the calls that wait for a device. On the meta device the others raise, as `tolist` and `nonzero` do."""

    READS = (torch.Tensor.item, torch.Tensor.__bool__, torch.Tensor.__int__, torch.Tensor.__index__)
    WRITES = (torch.tensor, torch.Tensor.new_tensor)

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in self.READS and args[0].is_meta:
            self._note()
            return False if function is torch.Tensor.__bool__ else 0
        result = function(*args, **kwargs or {})
        if function in self.WRITES and result.is_meta:
            self._note()
        return result

    def _note(self):
        """transformers' own are not ours to remove."""
        caller = traceback.extract_stack(limit=3)[0]
        if "transformers" not in Path(caller.filename).parts:
            self.calls.append(caller.line)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "glm_moe_dsa", *OTHER_FAMILIES])
def test_decode_never_waits_for_the_device(family, kind):
    model, ids = _patched(tiny.make_model(family)).to("meta"), IDS.to("meta")
    model.set_experts_implementation("batched_mm")
    cache = tiny.new_cache(model, kind)
    with Waits() as probed:
        model(ids[:, :-4], cache=cache)
        int(ids[0, 0])
    assert probed.calls[-1] == "int(ids[0, 0])"
    with Waits() as waits:
        for step in range(1 if family in ("llama", "glm_moe_dsa") else 4):  # in others, one key may pool four tokens
            model(ids[:, -1:], cache=cache, attention_mask=torch.ones_like(ids[:, : 15 + step]))
    assert waits.calls == []


@pytest.mark.parametrize(
    ("number", "block", "scale_number", "most"),
    [("e4m3", (128, 128), None, 7), ("int4", (1, 128), None, 6), ("e2m1", (1, 16), "e4m3", 10)],
)
def test_a_quantised_linear_layer_is_a_few_launches(number, block, scale_number, most):
    rows, columns = 14336, 4096  # the largest in a layer of an 8B model
    with torch.device("meta"):
        x, codes = torch.empty(1, columns), torch.empty(rows, columns // (1 if number == "e4m3" else 2)).byte()
        scales = torch.empty(rows // block[0], columns // block[1], dtype=torch.uint8 if scale_number else None)
    weight = QuantizedWeight(codes, number, columns, scales, block, scale_number, 3.0 if scale_number else 1.0)
    QuantizedLinear(x, None, None, weight).run()  # which makes the tables
    with Dispatched() as seen:
        QuantizedLinear(x, None, None, weight).run()
    launches = [op.name() for op in seen.ops if not op.is_view and not re.search("empty|view", op.name())]
    assert "aten::mm" in launches
    assert len(launches) <= most, launches


def test_a_dense_model_says_once_that_its_gain_is_a_cpus():
    attention_function._warn_of_no_gain.cache_clear()
    model, counts = _patched(tiny.make_model("llama")), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for device in ("cpu", "meta", "meta"):
            model.to(device)(IDS.to(device))
            counts.append(sum("gain only on CPUs" in str(x.message) for x in caught))
    assert counts == [0, 1, 1]

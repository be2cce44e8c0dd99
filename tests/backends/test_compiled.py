"""What the compiler makes of the Triton kernels: in the oldest supported release, in the installed one, and executed.

Everything would take half an hour, so each call is built for one target and the main ones for several.
docs/internals/kernels.md has the commands that do the rest.
"""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.builds
HERE = Path(__file__).parent
HOME = Path(os.environ.get("INDEXCACHE_TRITON_HOME") or HERE.parents[1] / ".triton")
OLDEST, TTSEM = ["triton-3.6.0"], ["triton-3.8.0", "ttsem-0.1.0"]

# What one block may have, in KiB.
SHARED_MEMORY = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64}
FORWARD = ("score", "score_groups", "sum_lanes", "weigh", "combine")
MAIN = ["scores, bf16, 64 heads", "scores, FP8 queries", "attention, V3.2, bf16", "attention, V3.2, FP8 decode"]
DECODE = ["topk", "write, fp8", "write, V3.2"]  # the rest of a decode step
OTHERS = [name for name in runpy.run_path(str(HERE / "production_calls.py"))["CALLS"] if name not in MAIN + DECODE]
KNOWN_SPILLS = {("oldest", "sm_80", "select"): 104}  # bytes, as in docs/internals/kernels.md
TARGETS = {
    "oldest": {"sm_80": MAIN[2:] + DECODE + OTHERS[0::4], "sm_89": MAIN[1:2], "sm_90": MAIN[1:3] + OTHERS[1::4]},
    "installed": {
        "sm_80": MAIN[:1] + MAIN[2:] + DECODE,
        "sm_86": OTHERS[2::4],
        "sm_89": MAIN[1:2],
        "sm_90": MAIN[1:] + OTHERS[3::4],
        **dict.fromkeys(("sm_100", "gfx942"), MAIN[3:]),
    },
}


def environment_with(folders):
    """Once scripts/setup-triton has been run, a folder that it should have made is a failure."""
    if folders and not HOME.exists():
        pytest.skip("run scripts/setup-triton first")
    assert all((HOME / name).is_dir() for name in folders), "run scripts/setup-triton again"
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([*(str(HOME / x) for x in folders), os.environ.get("PYTHONPATH", "")])
    return environment


def lines_of(script, arguments, folders):
    output = subprocess.check_output([sys.executable, HERE / script, *arguments], env=environment_with(folders))
    return list(map(json.loads, output.splitlines()))


def test_the_oldest_release_keeps_the_contract_under_its_interpreter():
    environment = environment_with([*OLDEST, "numpy-2.2.6"]) | {"TRITON_INTERPRET": "1"}
    program = "import sys, pytest, triton; assert triton.__version__.startswith('3.6.'); sys.exit(pytest.main())"
    suite = HERE.parent / "contract/test_contract.py::test_contract_of_gpu_kernels"
    options = "-q", "-k", "triton", "-p", "no:cacheprovider"
    subprocess.run([sys.executable, "-c", program, suite, *options], env=environment, check=True)


@pytest.mark.parametrize("release", TARGETS)
def test_kernels_fit_and_repeat_no_product(release):
    arguments = [word for architecture, calls in TARGETS[release].items() for word in (architecture, *calls)]
    kernels = lines_of("compile_triton.py", arguments, OLDEST if release == "oldest" else [])
    asked = {(architecture, call) for architecture, calls in TARGETS[release].items() for call in calls}
    assert {(x["architecture"], x["call"]) for x in kernels} >= asked
    assert all(x["triton"].startswith("3.6.") for x in kernels) or release != "oldest"
    assert [x for x in kernels if x["spilled"] > KNOWN_SPILLS.get((release, x["architecture"], x["kernel"]), 0)] == []
    assert [x for x in kernels if x["shared"] > 1024 * SHARED_MEMORY[x["architecture"]]] == []

    assert [x for x in kernels if "backward" in x["call"] and x["atomics"]] == []  # so that gradients keep their bits

    multiplying = [
        x for x in kernels if x["kernel"] in FORWARD or ("backward" in x["call"] and x["kernel"] != "add_terms")
    ]
    multiplying = [x for x in multiplying if "fp32" not in x["call"]]
    assert [x for x in multiplying if not x["matrix"]] == []
    counted = [x for x in multiplying if x["architecture"] in ("sm_80", "sm_86", "sm_89", "sm_90")]
    assert [x for x in counted if x["kernel"] in ("score", "weigh", "combine") and not 1 <= x["of_need"] <= 1.15] == []
    assert [x for x in counted if x["kernel"] in ("weigh", "combine") and not x["prefetches"]] == []
    in_fp8 = [x for x in counted if "FP8 queries" in x["call"]]
    assert {"E4M3" in name for x in in_fp8 for name in x["matrix"]} == {True}

    # Decode's narrow tile gives prefill's bits only if it multiplies with the same kind of instruction.
    kinds = {
        (x["architecture"], name.partition(".")[0])
        for x in counted
        if x["kernel"] == "combine" and "V3.2" in x["call"]
        for name in x["matrix"]
    }
    assert len(kinds) == len(dict(kinds))

    # A head's largest logit cancels only if both of pooling's products round alike.
    products = {((x["architecture"], x["call"]), *x["matrix"]) for x in multiplying if "pooled" in x["call"]}
    assert len(products) == len({call for call, *_ in products}) > 0


@pytest.mark.parametrize(
    ("architecture", "words"),
    [
        (
            "sm_80",
            [
                "schedules.prefill",
                "a_long_row_is",
                "attention.infinite",
                "v41_page",
                "int8_scores_follow",
                "writing.quantised",
                "pooled.each_head",
            ],
        ),
        (
            "sm_90",
            [
                "schedules.prefill",
                "fp8_queries",
                "attention_page",
                "grouped.candidates",
                "backward.scores_at",
                "pooled.a_row_keeps",
            ],
        ),
    ],
)
def test_the_compilers_ir_keeps_the_contract_with_no_stray_access_or_race(architecture, words):
    cases = lines_of("run_compiled.py", [architecture, *words], TTSEM)
    assert all(any(word in x["case"] for x in cases) for word in words)
    assert [x for x in cases if x["failure"] or x["unchecked"] or not x["launches"]] == []


def test_every_candidate_tile_keeps_the_contract():
    cases = lines_of("run_compiled.py", ["sm_80", "schedules.prefill", "grouped.a_row_keeps", "--candidates"], TTSEM)
    assert {kind for x in cases for kind in x["tiles"]} == {"scores", "grouped_scores", "logits", "values"}
    assert [x for x in cases if x["failure"] or x["unchecked"] or not x["launches"]] == []


def test_a_planted_race_or_stray_store_fails():
    cases = lines_of("run_compiled.py", ["sm_80", "a_long_row_is_selected", "--faults"], TTSEM)
    assert {x["fault"]: x["failure"].rpartition(" ")[2] for x in cases} == {
        "a word that every piece stores": "(race)",
        "an arrival that orders nothing": "(race)",
        "a store one place too far": "(oob_write)",
    }

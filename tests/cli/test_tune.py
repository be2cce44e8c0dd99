"""`indexcache tune`, the file that it writes, and `indexcache check --bench`."""

import json

import pytest

from indexcache import cli
from indexcache.backends import triton
from indexcache.backends.interface import BuildError
from indexcache.backends.triton import tile_sizes, tuning
from indexcache.backends.triton.candidates import CANDIDATES
from indexcache.bench import tuner
from indexcache.bench.harness import OURS, Case, Result, Setting
from indexcache.bench.kernels import op_cases
from indexcache.cli import check, tune

pytest.importorskip("triton")
UNBUILT, WRONG, BEST = (CANDIDATES["logits"][number] for number in (5, 0, 2))


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv(tuning.PATH_VARIABLE, str(tmp_path / "new/tuning.json"))
    monkeypatch.setattr(tile_sizes, "IN_USE", {})
    return tuning.path()


def run(capsys, *arguments):
    status = cli.main(arguments)
    output = capsys.readouterr()
    return status, output.out + output.err


def test_the_fastest_tile_that_builds_and_keeps_the_contract_is_stored(file, triton_target, monkeypatch, capsys):
    architecture = triton.architecture(triton_target.device)

    def race(setting, contenders, inputs):
        tile = tile_sizes.tiles_for(architecture).logits
        if tile == UNBUILT:
            raise BuildError("out of shared memory")
        return {OURS: {WRONG: 1.0, BEST: 2.0}.get(tile, 3.0)}

    def case(target):
        assert tile_sizes.tiles_for(architecture).logits != WRONG, "different bits"

    monkeypatch.setattr(Setting, "race_kernels", race)
    monkeypatch.setattr(op_cases, "attention", lambda *_: Case(Result("", ""), [], {}, float))
    monkeypatch.setattr(tuner, "CASES", dict.fromkeys(tuner.CHECKS["logits"], case))
    tuning.store("sm_89", tuning.Tuning("Another", "3.1", {"scores": CANDIDATES["scores"][0]}))
    status, text = run(capsys, "tune", "--only", "logits", "--only", "values", "--device", str(triton_target.device))
    assert (status, text.count("is left out")) == (0, 2)
    assert "out of shared memory" in text
    assert "different bits" in text

    tile_sizes.IN_USE.clear()
    assert tile_sizes.tiles_for(architecture) == tile_sizes.default_tiles(architecture)._replace(logits=BEST)
    assert tile_sizes.tiles_for("sm_89") == tile_sizes.default_tiles("sm_89")  # tuned for another Triton
    shown = run(capsys, "info")[1]
    assert "logits  128 keys, 128 heads, 32 columns, 8 warps, 5 stages" in shown
    assert "tuned on Another with Triton 3.1" in shown
    assert shown.count("not used with this Triton") == 1


@pytest.mark.builds
def test_tune_really_times_each_candidate(file, triton_target, capsys):
    options = "--only", "grouped_scores", "--device", str(triton_target.device)
    report = json.loads(run(capsys, "tune", "--quick", "--json", *options)[1])
    trials = report["trials"]["grouped_scores"]
    assert {tuple(x["tile"].values()) for x in trials if x["seconds"] > 0} == set(CANDIDATES["grouped_scores"])
    assert sum(x["chosen"] for x in trials) == 1
    assert not file.exists()


def test_the_command_knows_every_kind_and_every_default_is_a_candidate():
    assert list(tune._KINDS) == list(CANDIDATES) == list(tuner.CHECKS)
    assert all(getattr(x, kind) in CANDIDATES[kind] for x in tile_sizes.DEFAULTS.values() for kind in CANDIDATES)


def test_without_a_gpu_there_is_nothing_to_tune(file, monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    status, text = run(capsys, "tune", "--device", "cpu")
    assert status == 1
    assert "only the Triton back end" in text


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:40], "not valid JSON"),
        (lambda text: "[]", "JSON object"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2"),
        (lambda text: text.replace("architectures", "gpus"), "architectures must be"),
        (lambda text: text.replace('"A100"', "null"), "sm_80.device"),
        (lambda text: text.replace('"keys": 128', '"keys": 100'), "sm_80.tiles.logits"),
        (lambda text: text.replace("logits", "has_fp8"), "sm_80.tiles.has_fp8"),
    ],
)
def test_a_damaged_file_is_named_and_left_alone(damage, cause, file, triton_target, capsys):
    tuning.store("sm_80", tuning.Tuning("A100", tuning.triton_release(), {"logits": BEST}))
    assert tuning.stored_tiles("sm_80") == {"logits": BEST}
    file.write_text(damaged := damage(file.read_text()))
    with pytest.warns(UserWarning, match=f"{file}.*{cause}"):
        assert tile_sizes.tiles_for("sm_80") == tile_sizes.default_tiles("sm_80")
    for command, wanted in ((["info"], 0), (["tune", "--device", str(triton_target.device)], 1)):
        status, text = run(capsys, *command)
        assert (status, str(file) in text, cause in text) == (wanted, True, True)
    assert file.read_text() == damaged


def test_one_report_holds_the_contract_and_the_times(capsys):
    command = "check", "--bench", "--device", "cpu", "--backend", "reference", "--only", "left_padding", "--json"
    report = json.loads(run(capsys, *command)[1])
    assert (report["passed"], report["failures"], report["not_run"]) == (1, {}, [])
    results = report["bench"]["results"]
    assert {x["work"] for x in results} == {"index_scores", "topk", "sparse_attention"}
    assert all(x["seconds"][OURS] > 0 and x["errors"][OURS] < 0.01 for x in results)
    assert "sparse_attention: 1 x 128 heads" in check.render(report)


@pytest.mark.parametrize("error", [1.0, float("nan")])
def test_a_wrong_answer_in_the_benchmark_fails_the_check(error, monkeypatch, capsys):
    monkeypatch.setattr(op_cases, "relative_error", lambda exact, answer: error)
    command = "check", "--bench", "--device", "cpu", "--backend", "reference", "--only", "left_padding", "--json"
    status, text = run(capsys, *command)
    assert status == 1
    assert "has an error of" in json.loads(text)["failures"]["bench.attention_decode"]


def test_a_report_that_runs_out_of_time_says_what_it_lacks(monkeypatch, capsys):
    monkeypatch.setattr(check, "_CONTRACT_SECONDS", 0)
    monkeypatch.setattr(check, "_TOTAL_SECONDS", 0)
    text = run(capsys, "check", "--bench", "--device", "cpu", "--only", "left_padding")[1]
    assert "Time ran out before selection.left_padding, bench.attention_prefill" in text
    assert "0 cases passed" in text

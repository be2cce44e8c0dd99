"""RULER's six offline tasks through lm-evaluation-harness, as the model is and under `patch(model, "auto")`.

Needs `pip install "lm_eval[ruler]"`. It prints the table so far after each sample of every task, so stop it at will.
"""

import argparse
import statistics

from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM

import indexcache
from indexcache.calibrate.intervals import standard_error

TASKS = ["niah_single_1", "niah_multikey_2", "niah_multikey_3", "ruler_vt", "ruler_cwe", "ruler_fwe"]


def print_table(scores: dict[str, list[tuple[float, float]]]) -> None:
    every_pair = [pair for pairs in scores.values() for pair in pairs]
    for name, pairs in {**scores, "mean": every_pair}.items():
        dense, patched = map(statistics.mean, zip(*pairs, strict=True))
        print(f"{name:16} {len(pairs):4} samples: dense {dense:5.1f}, patched {patched:5.1f}")
    changes = [patched - dense for dense, patched in every_pair]
    margin = 1.96 * standard_error(*zip(*every_pair, strict=True))
    lower, higher = sum(change < 0 for change in changes), sum(change > 0 for change in changes)
    print(f"change {statistics.mean(changes):+.1f} ± {margin:.1f}; {lower} lower, {higher} higher\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--samples", type=int, default=500, help="of each task")
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()

    dense, patched = (AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype) for _ in range(2))
    indexcache.patch(patched, "auto")
    runners = [HFLM(model, tokenizer=arguments.model, max_length=2 * arguments.tokens) for model in (dense, patched)]
    manager = TaskManager(metadata={"tokenizer": arguments.model, "max_seq_lengths": [arguments.tokens]})
    tasks = manager.load(TASKS)["tasks"]
    for task in tasks.values():
        task.build_all_requests(
            limit=arguments.samples,
            apply_chat_template=True,
            fewshot_as_multiturn=True,
            chat_template=runners[0].apply_chat_template,
        )

    scores: dict[str, list[tuple[float, float]]] = {name: [] for name in tasks}
    for sample in range(arguments.samples):
        for name, task in tasks.items():
            request = task.instances[sample]
            answers = [runner.generate_until([request], disable_tqdm=True) for runner in runners]
            before, after = (
                100 * task.process_results(request.doc, answer)[str(arguments.tokens)] for answer in answers
            )
            scores[name].append((before, after))
        print_table(scores)


if __name__ == "__main__":
    main()

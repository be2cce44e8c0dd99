"""A search's report: one HTML file with no scripts and no links."""

import io
from html import escape
from pathlib import Path
from typing import Any

from indexcache.files import replaced_file

_MARK = '<meta name="generator" content="indexcache">'
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin-top: 2rem }
.pattern { display: flex; flex-wrap: wrap; gap: 2px; font: 600 14px/1.9 ui-monospace, monospace }
.pattern span { width: 1.9em; text-align: center; border-radius: 3px; background: #e6eaef }
.pattern .F { background: #1f5fa8; color: #fff }
.figures { display: flex; flex-wrap: wrap; gap: 1rem } figure { flex: 1 1 22rem; margin: 0 }
figcaption, small { color: #505b69; font-size: .875rem } svg { width: 100%; height: auto }
table { border-collapse: collapse } td, th { padding: .2rem 1.2rem .2rem 0; text-align: left }
th, td:not(:last-child) { overflow-wrap: normal } tr + tr { border-top: 1px solid #e6eaef }
pre { white-space: pre-wrap; background: #f4f6f8; padding: .6rem; font-size: .8rem; user-select: all }
"""


def check_replaceable(path: Path) -> None:
    if path.exists():
        with path.open("rb") as file:
            if (start := file.read(1024)) and _MARK.encode() not in start:
                raise FileExistsError(f"{path} exists and is not a search report, so it is not replaced")


def write(path: Path, report: dict[str, Any]) -> None:
    """`report` is what `indexcache search --json` prints."""
    held, pattern = report["held_out"], report["pattern"]
    rows = [("All", held["searched"][0]), ("Searched", held["searched"][-1]), ("Uniform", held["uniform"][-1])]
    table = "".join(
        f"<tr><td>{name}<td>{point['pattern'].count('F')}<td>{point['loss']:.4f}<td><code>{point['pattern']}</code>"
        for name, point in rows
    )
    cells = "".join(f'<span class="{x}" title="indexer layer {i}">{x}</span>' for i, x in enumerate(pattern))
    seconds = held["seconds"]
    page = f"""<!doctype html>
<html lang="en"><meta charset="utf-8">{_MARK}<meta name="viewport" content="width=device-width, initial-scale=1">
<title>IndexCache pattern for {escape(report["model"])}</title><style>{_STYLE}</style>
<h1>IndexCache pattern for {escape(report["model"])}</h1>
<div class="pattern">{cells}</div>
<p>{pattern.count("F")} of {len(pattern)} indexers run. A forward pass over {held["tokens"]:,} tokens takes
{seconds["searched"]:.3g} s in place of {seconds["all"]:.3g} s: a speed-up of
<b>{seconds["all"] / seconds["searched"]:.2f}x</b>. Indexing is the one quadratic step, so the gain grows with the
context.<br><small>{escape(report["machine"])}, {escape(report["dtype"])}, k={report["identity"]["k"]}</small>
<h2>On held-out text</h2>
<table><tr><th><th>Indexers<th>Loss<th>Pattern{table}</table><br>
<div class="figures">
<figure>{_svg(loss_figure(held))}<figcaption>Nats a token, on {held["samples"]} samples that the search did not see.
A bar is one standard error of the difference from all indexers.</figcaption></figure>
<figure>{_svg(overlap_figure(held))}<figcaption>The share of one layer's selected keys that another selects too, with
all indexers running.</figcaption></figure>
</div>
<h2>Use it</h2>
<p>Python</p><pre>indexcache.patch(model, "{pattern}")</pre>
<p>vLLM</p><pre>{escape(report["vllm"])}</pre>
<p>SGLang</p><pre>{escape(report["sglang"])}</pre>
</html>
"""
    check_replaceable(path)
    with replaced_file(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")


def loss_figure(held: dict[str, Any]) -> Any:
    figure, axes = _figure()
    for name, style in (("uniform", "s--C1"), ("searched", "o-C0")):
        kept, losses = [point["pattern"].count("F") for point in held[name]], [point["loss"] for point in held[name]]
        errors = [point["standard_error"] or 0 for point in held[name]]
        axes.errorbar(kept, losses, errors, fmt=style, capsize=3, label=name)
    axes.set(xlabel="indexers kept", ylabel="held-out loss", xticks=kept)
    axes.invert_xaxis()
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def overlap_figure(held: dict[str, Any]) -> Any:
    figure, axes = _figure()
    layers = held["overlap"]["layers"]
    figure.colorbar(axes.imshow(held["overlap"]["shares"], vmax=1, interpolation="none"), label="top-k overlap")
    ticks = range(0, len(layers), -(-len(layers) // 10))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ticks, [layers[tick] for tick in ticks])
        axis.set_label_text("layer")
    return figure


def _figure() -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 4), layout="constrained")
    return figure, figure.subplots()


def _svg(figure: Any) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]

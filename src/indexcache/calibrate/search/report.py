"""A search's report: one HTML file with no scripts and no links."""

import io
from html import escape
from pathlib import Path
from typing import Any

from indexcache.calibrate import verdict
from indexcache.files import replaced_file

_MARK = '<meta name="generator" content="indexcache">'
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin-top: 2rem }
.pattern { display: flex; flex-wrap: wrap; gap: 2px; font: 600 14px/1.9 ui-monospace, monospace }
.pattern span { width: 1.9em; text-align: center; border-radius: 3px; background: #e6eaef }
.pattern small { display: block; color: inherit; font: 400 11px/1.5 system-ui, sans-serif }
.verdict { font-size: 1.1rem; border-left: 4px solid #1f5fa8; padding-left: 1rem }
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
    title = f"IndexCache pattern for {escape(report['model'])}"
    page = f"""<!doctype html>
<html lang="en"><meta charset="utf-8">{_MARK}<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{_STYLE}</style>
<h1>{title}</h1>
{_summary(report)}
{_losses(report)}
{_retrieval(report["held_out"]["retrieval"])}
{_usage(report)}
</html>
"""
    check_replaceable(path)
    with replaced_file(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")


def _summary(report: dict[str, Any]) -> str:
    held, pattern = report["held_out"], report["pattern"]
    letters = zip(report["identity"]["layers"]["indexed"], pattern, strict=True)
    cells = "".join(f'<span class="{letter}">{letter}<small>{layer}</small></span>' for layer, letter in letters)
    searched, baseline = held["seconds"]["searched"], held["seconds"].get("unpatched", held["seconds"]["all"])
    sentences = [*report["verdict"], *([verdict.approximation(report["top_k"])] if report["approximate"] else [])]
    return f"""<p class="verdict">{escape(" ".join(sentences))}</p>
<div class="pattern">{cells}</div>
<p>{pattern.count("F")} of {len(pattern)} layers select (F), and the others share (S); each has its number below it.
A forward pass over {held["tokens"]:,} tokens takes {searched:.3g} s, and {baseline:.3g} s in the
{held["baseline"]["name"]} model: a speed-up of <b>{baseline / searched:.2f}x</b>. The gain grows with the context.<br>
<small>{escape(report["machine"])}, {escape(report["dtype"])}, k={report["top_k"]}</small>"""


def _losses(report: dict[str, Any]) -> str:
    held = report["held_out"]
    points = {"All Full": held["searched"][0], "Searched": held["searched"][-1], "Uniform": held["uniform"][-1]}
    rows = [["", "Full layers", "Loss", "Pattern"]]
    if report["approximate"]:
        rows.append(["Unpatched", "", f"{held['baseline']['loss']:.4f}", ""])
    rows += [[name, str(x["pattern"].count("F")), f"{x['loss']:.4f}", x["pattern"]] for name, x in points.items()]
    return f"""<h2>Loss on held-out text</h2>
<p>The search saw {report["samples"]} samples of {escape(report["text"])}. These figures are from {held["samples"]}
samples of {escape(report["held_out_text"])}.</p>
{_table(rows)}<br>
<div class="figures">
<figure>{_svg(loss_figure(held))}<figcaption>Nats a token. A bar is one standard error of the difference from all
layers Full.</figcaption></figure>
<figure>{_svg(overlap_figure(held))}<figcaption>The share of one layer's selected keys that another selects too, with
all layers Full.</figcaption></figure>
</div>"""


def _retrieval(retrieval: dict[str, Any] | None) -> str:
    if retrieval is None:
        return "<h2>Retrieval</h2><p>Not measured: no questions were asked for, or the samples are too short.</p>"
    return f"""<h2>Retrieval</h2>
<p>Five-digit codes are hidden in the held-out text, and asked for at its end. The last columns say how deep in the text
a code was.</p>
{_table(verdict.retrieval_rows(retrieval))}"""


def _usage(report: dict[str, Any]) -> str:
    call = f'indexcache.patch(model, "{report["pattern"]}", top_k={report["top_k"]})'
    ways = {"Python": call} | {name: report[name.lower()] for name in report["engines"]}
    return "<h2>Use it</h2>" + "".join(f"<p>{name}</p><pre>{escape(text)}</pre>" for name, text in ways.items())


def _table(rows: list[list[str]]) -> str:
    heading = "".join(f"<th>{escape(cell)}" for cell in rows[0])
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}" for cell in row) for row in rows[1:])
    return f"<table><tr>{heading}{body}</table>"


def loss_figure(held: dict[str, Any]) -> Any:
    figure, axes = _figure()
    for name, style in (("uniform", "s--C1"), ("searched", "o-C0")):
        kept, losses = [point["pattern"].count("F") for point in held[name]], [point["loss"] for point in held[name]]
        errors = [point["standard_error"] or 0 for point in held[name]]
        axes.errorbar(kept, losses, errors, fmt=style, capsize=3, label=name)
    axes.axhline(held["baseline"]["loss"], color="grey", linestyle=":", label=held["baseline"]["name"])
    axes.set(xlabel="Full layers", ylabel="held-out loss", xticks=kept)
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

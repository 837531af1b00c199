"""Draws the README's chart from the tables of docs/performance.md."""

from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
OURS, THEIRS = "#1f6fb2", "#a9b1ba"


def rows():
    """Each row of each table, by its headings. A blank first cell repeats the one above."""
    for block in (DOCS / "performance.md").read_text("utf-8").split("\n\n"):
        if block.startswith("|"):
            headings, _, *lines = ([cell.strip() for cell in line[1:-1].split("|")] for line in block.splitlines())
            first = ""
            for cells in lines:
                cells[0] = first = cells[0] or first
                yield dict(reversed([*zip(headings, cells, strict=True)]))  # of equal headings, the first counts


def h100():
    found = [row for row in rows() if row.get("shape") == "Llama-3.1-8B"]
    bars = {f"tsrun {row['format']}": 1000 / float(row["decode after 1,024 tokens, ms"]) for row in found}
    return bars | {"transformers bf16,\ntorch.compile": 1000 / float(found[0]["transformers"])}


def cpu(case):
    row = next(row for row in rows() if (row.get("model"), row.get("case")) == ("SmolLM2-135M int4", case))
    return {name: float(row[name].replace(",", "")) for name in ("tsrun", "llama.cpp", "onnxruntime-genai", "OpenVINO")}


panels = {
    "H100, Llama-3.1-8B: decode": h100(),
    "2 Zen 3 cores, SmolLM2-135M int4: decode": cpu("decode"),
    "The same: prefill": cpu("prefill of 512"),
}
pyplot.rcParams |= {"svg.hashsalt": "tscompile", "svg.fonttype": "none", "font.size": 9}
figure, axes = pyplot.subplots(1, len(panels), figsize=(10, 2.3), layout="constrained")
for plot, (title, bars) in zip(axes, panels.items(), strict=True):
    names = sorted(bars, key=bars.get)
    colours = [OURS if name.startswith("tsrun") else THEIRS for name in names]
    plot.bar_label(plot.barh(names, [bars[name] for name in names], color=colours), fmt="{:,.0f}", padding=3)
    plot.set(xticks=[], xlabel="tokens a second", xmargin=0.25)
    plot.set_title(title, fontsize=9, fontweight="bold")
    plot.spines[["top", "right", "bottom"]].set_visible(False)
figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})

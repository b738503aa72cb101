"""Draws `docs/performance.svg` from the tables of `docs/performance.md`."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
#: For each rival: the heading above its table, the column with the speed-up, and its colour.
RIVALS = {
    "tf.distribute, `fit` on 2 replicas": ("`fit` in one process", "Over tf.distribute", "#0072b2"),
    "tf.distribute, a loop on 2 workers": (
        "A custom loop on 2 workers",
        "Speed-up, MPI",
        "#56b4e9",
    ),
    "Keras on JAX, 2 replicas": ("`fit` in one process", "Over JAX", "#009e73"),
    "PyTorch DDP, 2 workers": ("`fit` on 2 workers", "Speed-up", "#e69f00"),
}
WIDTH = 0.2


def table_under(heading: str) -> list[dict[str, str]]:
    """The models' rows."""
    section = PAGE.read_text().split(f"## {heading}\n")[1]
    table = next(block for block in section.split("\n\n") if block.startswith("|"))
    names, _, *rows = ([cell.strip() for cell in row.split("|")] for row in table.splitlines())
    return [dict(zip(names, row, strict=True)) for row in rows if row[2]]


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mirrorflow"})
    figure, panel = plt.subplots(figsize=(8, 3.4), layout="constrained")
    for offset, (rival, (heading, column, colour)) in enumerate(RIVALS.items()):
        rows = table_under(heading)
        places = np.arange(len(rows))
        speeds = [float(row[column].split()[0]) for row in rows]
        middles = places + (offset - (len(RIVALS) - 1) / 2) * WIDTH
        bars = panel.bar(middles, speeds, WIDTH, label=rival.replace("`", ""), color=colour)
        panel.bar_label(bars, fmt="%.1f", fontsize="small")
    panel.axhline(1, color="#555555", linewidth=0.8, linestyle="--")
    panel.set_xticks(places, [row["Model"] for row in rows])
    panel.set_ylabel("Speed-up on 2 CPU cores (1 = as fast)")
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(title="mirrorflow against", alignment="left", frameon=False, loc="upper left")
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

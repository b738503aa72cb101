"""Draws `docs/performance.svg` from the tables of `docs/performance.md`."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
#: For each panel: the heading above its table, and the columns that it compares with the first.
PANELS = {
    "`fit` in one process": ("tf.distribute", "One device", "mirrorflow"),
    "Training on 2 workers": ("tf.distribute", "PyTorch DDP", "MPI"),
}
COLOURS = ("#999999", "#e69f00", "#0072b2")


def table_under(heading: str) -> list[dict[str, str]]:
    section = PAGE.read_text().split(f"## {heading}\n")[1]
    table = next(block for block in section.split("\n\n") if block.startswith("|"))
    names, _, *rows = ([cell.strip() for cell in row.split("|")] for row in table.splitlines())
    return [dict(zip(names, row, strict=True)) for row in rows if row[2]]


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mirrorflow"})
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
    for panel, (heading, columns) in zip(panels, PANELS.items(), strict=True):
        rows = table_under(heading)
        places = np.arange(len(rows))
        for offset, column in enumerate(columns):
            speeds = [float(row[columns[0]]) / float(row[column]) for row in rows]
            label = "mirrorflow" if column == "MPI" else column
            panel.bar(
                places + (offset - 1) * 0.28, speeds, 0.28, label=label, color=COLOURS[offset]
            )
        panel.set_xticks(places, [row["Model"] for row in rows])
        panel.set_title(heading.replace("`", "") + ", 2 CPU cores")
        panel.spines[["top", "right"]].set_visible(False)
        panel.legend(frameon=False, loc="upper center", ncols=3, fontsize="small")
        panel.margins(y=0.15)
    panels[0].set_ylabel("Steps per second, tf.distribute = 1")
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

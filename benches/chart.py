"""Draws each table of times in benches/results as a chart in docs/pictures.

A table is CSV. Its first cell is the title, its second column is hiptile's and the others
are the peers'. Times are in microseconds, and an empty cell is a workload that was not measured.
"""

import argparse
import csv
import itertools
import math
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
# Okabe and Ito's colours. The markers distinguish peers without them.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
MARKERS = "osD^vP"
# Text is kept as text, `$` starts no formula, and the same table gives the same bytes.
STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "svg.hashsalt": "hiptile",
    "font.size": 9,
}


def read_table(table: Path) -> tuple[list[str], list[str], list[list[float]]]:
    """The header, the row labels, and the times, with NaN for an empty cell."""
    with table.open(encoding="utf-8-sig", newline="") as file:
        lines = [line for line in csv.reader(file, skipinitialspace=True) if any(line)]
    if len(lines) < 2 or len(lines[0]) < 3:
        raise ValueError(
            "the table needs a header and a row, with columns for hiptile and a peer"
        )
    header, *rows = lines
    times = [[float(cell.strip() or "nan") for cell in row[1:]] for row in rows]
    for row, values in zip(rows, times, strict=True):
        if len(row) != len(header):
            raise ValueError(f"{row[0]!r} has {len(row)} cells, not {len(header)}")
        if math.isnan(values[0]) or any(x <= 0 or math.isinf(x) for x in values):
            raise ValueError(
                f"{row[0]!r} needs a time for hiptile, and all times must be positive"
            )
    return header, [row[0] for row in rows], times


def draw_chart(
    header: list[str], labels: list[str], times: list[list[float]]
) -> Figure:
    """Each peer's time over hiptile's. The figure is white, so that it reads on a dark page."""
    title, library_name, *peers = header
    figure = Figure(figsize=(8.5, 1.5 + 0.21 * len(labels)))
    # A browser's font may be wider than the one that is measured here.
    figure.set_layout_engine("constrained", rect=(0.02, 0, 0.98, 1))
    axes, row_positions = figure.subplots(), range(len(labels))
    styles = itertools.cycle(zip(COLOURS, MARKERS, strict=True))
    for column, (peer, (colour, marker)) in enumerate(zip(peers, styles), 1):
        ratios = [row[column] / row[0] for row in times]
        axes.plot(
            ratios, row_positions, marker, color=colour, label=peer, mfc="none", mew=1.5
        )

    axes.set_xscale("log")
    low, high = min(axes.get_xlim()[0], 0.7), max(axes.get_xlim()[1], 2)
    mantissas = (1, 2, 5) if high / low > 8 else (1, 1.5, 2, 3, 5, 7)
    ticks = [mantissa * 10.0**power for power in range(-3, 5) for mantissa in mantissas]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlim(low, high)
    axes.axvspan(low, 1, color="#fbe3dc", zorder=0)
    axes.axvline(1, color="black", linewidth=1, zorder=1.5)
    axes.set_xlabel(
        f"The peer's time over {library_name}'s. In the shaded part {library_name} loses."
    )

    axes.set_yticks(row_positions, labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    time_axis = axes.secondary_yaxis("right")
    time_axis.set_yticks(
        row_positions, [f"{row[0]:.{int(row[0] < 100)}f}" for row in times]
    )
    time_axis.set_ylabel(f"{library_name}, in microseconds")
    axes.grid(color="#dddddd", linewidth=0.5)
    figure.suptitle(title, fontweight="bold")
    figure.legend(loc="outside lower center", ncols=len(peers), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_tables = sorted((ROOT / "benches/results").glob("*.csv"))
    parser.add_argument("tables", nargs="*", type=Path, default=default_tables)
    parser.add_argument("--out", type=Path, default=ROOT / "docs/pictures")
    options = parser.parse_args()
    for table in options.tables:
        try:
            with rc_context(STYLE):
                output_path = options.out / f"{table.stem}.svg"
                draw_chart(*read_table(table)).savefig(
                    output_path, metadata={"Date": None}
                )
        except (OSError, ValueError) as error:
            sys.exit(f"{table}: {error}")


if __name__ == "__main__":
    main()

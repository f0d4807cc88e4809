"""Whether coverage and false alarms are near what `assess` promises by default."""

from collections.abc import Mapping
from statistics import fmean

from dubito_bench.harness.results import Results

_AIMS = {"coverage": (0.88, 0.94), "false_alarms": (0.03, 0.07)}


def promises(tables: Mapping[str, Results]) -> str:
    """A sentence for each figure: its mean over the tables, and those that miss the aim."""
    sentences = []
    for figure, (least, most) in _AIMS.items():
        found = {name: group.mean(figure) for name, group in tables.items() if group.has(figure)}
        outside = [f"{name} ({x:.3f})" for name, x in found.items() if not least <= x <= most]
        if found:
            sentences.append(
                f"Mean {figure.replace('_', ' ')}: {fmean(found.values()):.3f}. "
                f"Outside the aim of {least} to {most}: {', '.join(outside) or 'none'}."
            )
    return " ".join(sentences)

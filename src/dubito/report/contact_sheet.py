"""The images that a reviewer should look at first."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from dubito.arrays import Ints
from dubito.data.images.collection import Images
from dubito.data.images.pictures import Shape, png_text
from dubito.data.targets import Labels
from dubito.display import format_score
from dubito.report.evidence import Evidence, image_schema

_SHOWN, _LONGEST_SIDE = 16, 96


class Thumbnail(NamedTuple):
    """One image of a sheet."""

    png: str  # in base64
    name: str  # of its file, or its place among the images
    caption: str


def contact_sheets(evidence: Evidence) -> dict[str, list[Thumbnail]]:
    """Under each title, the worst first. There are none unless the evidence has its images."""
    if (images := evidence.images) is None:
        return {}
    outcomes, target = evidence.outcomes, evidence.model.target
    height, width, channels = image_schema(evidence.model.schema).shape
    shrinkage = min(_LONGEST_SIDE / max(height, width), 1)
    shape = Shape(max(round(shrinkage * height), 1), max(round(shrinkage * width), 1), channels)

    strangest = np.argsort(-outcomes.novelty_scores, kind="stable")[:_SHOWN]
    scores = [f"novelty score {score:.1f}" for score in outcomes.novelty_scores[strangest]]
    answers, truths = outcomes.expectations, outcomes.targets
    if isinstance(target, Labels):
        guesses, confidence = answers.argmax(axis=1), answers.max(axis=1)
        wrong = np.flatnonzero(guesses != truths)
        wrong = wrong[np.argsort(-confidence[wrong], kind="stable")[:_SHOWN]]
        labels = target.classes
        mistakes = [
            f"{labels[truths[row]]}, taken for {labels[guesses[row]]} at {confidence[row]:.0%}"
            for row in wrong
        ]
    else:
        wrong = np.argsort(-outcomes.losses["nll"], kind="stable")[:_SHOWN]
        mistakes = [
            f"{format_score(truths[row], 3)}, taken for {format_score(answers[row, 0], 3)}"
            for row in wrong
        ]
    return {
        "The most unfamiliar": _thumbnails(images, strangest, scores, shape),
        "The most confidently wrong": _thumbnails(images, wrong, mistakes, shape),
    }


def _thumbnails(
    images: Images, rows: Ints, captions: Sequence[str], shape: Shape
) -> list[Thumbnail]:
    if not len(rows):
        return []
    shown = images.take(rows)
    names = [PurePath(path).name for path in shown.shown().get("path", ())]
    names = names or [f"image {position + 1:,}" for position in shown.chosen]
    return [*map(Thumbnail, map(png_text, shown.encode(shape).load()), names, captions)]

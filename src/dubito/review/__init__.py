"""What a reviewer asks of a fitted model: is it sound, why this answer, and has the data moved."""

from collections.abc import Container

from dubito.errors import InputError
from dubito.predictive.profile import Profile
from dubito.runtime.model import Model

FALSE_ALARM = 0.02
"""The chance that an ordinary batch raises an alarm of drift in any column."""


def profile_of(model: Model, purpose: str) -> Profile:
    """The model's profile of its training rows, or an error that says what it lacks."""
    if model.profile is None:
        raise InputError(
            f"This model comes from a file of format 1, which lacks the histograms and prototypes "
            f"of the training rows that {purpose} needs. Fit it again."
        )
    return model.profile


def free_name(name: str, reserved: Container[str], names: Container[str]) -> str:
    """One of the user's column `names`, with `input_` before it if a result has that name."""
    if name in reserved:
        while name in reserved or name in names:
            name = f"input_{name}"
    return name

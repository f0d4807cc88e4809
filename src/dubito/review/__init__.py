"""Questions that a reviewer asks of a fitted model: why this answer, and has the data moved."""

from dubito.errors import InputError
from dubito.predictive.profile import Profile
from dubito.runtime.model import Model

FALSE_ALARM = 0.02
"""The chance that an ordinary batch raises an alarm of drift in any column."""


def profile_of(model: Model, purpose: str) -> Profile:
    """The model's profile, or a refusal that says what it lacks."""
    if model.profile is None:
        raise InputError(
            f"This model comes from a file of format 1, which lacks the histograms and prototypes "
            f"of the training rows that {purpose} needs. Fit it again."
        )
    return model.profile

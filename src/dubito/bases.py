"""scikit-learn's base classes, or empty ones in an install for serving, which leaves it out."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

__all__ = ["BaseEstimator", "ClassifierMixin", "RegressorMixin"]

if TYPE_CHECKING or find_spec("sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
else:
    BaseEstimator, ClassifierMixin, RegressorMixin = (type(name, (), {}) for name in __all__)

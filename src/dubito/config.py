"""The settings of a fit, checked before any work starts."""

import math
import os
import re
import tomllib
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

from dubito.architecture import ACTIVATIONS
from dubito.errors import InputError

METHODS = {
    "auto": "auto:fit",
    "nas": "nas:fit",
    "dun": "dun:fit",
    "ensemble": "baselines:fit",
    "dropout": "baselines:fit",
    "bayes": "baselines:fit",
    "plain": "baselines:fit",
    "laplace": "laplace:fit",
    "mimo": "mimo:fit",
}
"""Each method's function in `dubito.methods`, which is not imported until a fit needs PyTorch."""

EFFORTS = ("quick", "standard", "thorough", "paper")

AUGMENTATIONS = ("shift", "rotate", "zoom", "flip", "blur", "brightness", "noise")
TEMPLATES = ("mlp", "lenet", "resnet", "resnet50")

ControllerKind = Literal["score", "gate", "random"]
DepthObjective = Literal["elbo", "marginal"]
DepthPrior = Literal["uniform", "decaying"]
DepthPosterior = Literal["variational", "exact"]
Noise = Literal["input", "constant"]
PruningRule = Literal["mode", "mean", "near_max", "validation"]


class _Rule(NamedTuple):
    wanted: str
    holds: Callable[[Any], bool]


def _one_of(choices: Collection[str]) -> _Rule:
    return _Rule(f"one of {', '.join(choices)}", lambda v: isinstance(v, str) and v in choices)


def _number(wanted: str, holds: Callable[[Any], bool], kind: type = Real) -> _Rule:
    def is_number(value: Any) -> bool:
        is_of_kind = isinstance(value, kind) and not isinstance(value, bool)
        return is_of_kind and math.isfinite(value)

    return _Rule(wanted, lambda v: is_number(v) and holds(v))


def _duration(unit: str) -> _Rule:
    return _number(f"a number of {unit} above 0", lambda v: v > 0)


def _whole(least: int) -> _Rule:
    return _number(f"a whole number of at least {least}", lambda v: v >= least, Integral)


def _list_of(rule: _Rule) -> _Rule:
    return _Rule(
        f"a list of one or more values, each {rule.wanted}",
        lambda v: isinstance(v, list | tuple) and len(v) > 0 and all(map(rule.holds, v)),
    )


def _setting(rule: _Rule, default: Any = None) -> Any:
    return field(default=default, metadata={"rule": rule})


def _check_settings(settings: "Config | FitOptions") -> None:
    """Check each field that has a rule. None is allowed where it is the default."""
    for setting in fields(settings):
        value, rule = getattr(settings, setting.name), setting.metadata.get("rule")
        is_unset = value is None and setting.default is None
        if rule and not is_unset and not rule.holds(value):
            raise InputError(f"{setting.name} must be {rule.wanted}, but is {value!r}.")


def _checked_bounds(bounds: Any) -> Any:
    """`auto`, or two floats, with None in the place of an infinite one."""
    if isinstance(bounds, str) and bounds == "auto":
        return bounds
    pair = bounds.tolist() if hasattr(bounds, "tolist") else bounds
    if isinstance(pair, list | tuple) and len(pair) == 2:
        low = -math.inf if pair[0] is None else pair[0]
        high = math.inf if pair[1] is None else pair[1]
        if isinstance(low, Real) and isinstance(high, Real) and low < high:
            return tuple(float(end) if math.isfinite(end) else None for end in (low, high))
    raise InputError(
        f"bounds must be 'auto', or a low and a higher number with None for no bound, such as "
        f"(0, None), but is {bounds!r}."
    )


def _plain(value: Any) -> Any:
    """Lists become tuples, which hash, and NumPy scalars become Python's, which JSON takes."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if hasattr(value, "item") else value


_POSITIVE = _number("a number above 0", lambda v: v > 0)
_NOT_NEGATIVE = _number("a number of at least 0", lambda v: v >= 0)
_SHARE = _number("a number between 0 and 1, both excluded", lambda v: 0 < v < 1)
_RATE = _number("at least 0 and below 1", lambda v: 0 <= v < 1)
_ODD = _number("an odd whole number", lambda v: v > 0 and v % 2 == 1, Integral)
_BOOLEAN = _Rule("true or false", lambda v: isinstance(v, bool))
_AUGMENT = _Rule(
    f"auto, none, or a list of names from {', '.join(AUGMENTATIONS)}",
    lambda v: _one_of(["auto", "none"]).holds(v) or _list_of(_one_of(AUGMENTATIONS)).holds(v),
)
_ESTIMATORS = _Rule(
    "a list of scikit-learn estimators, such as [RandomForestClassifier()]",
    lambda v: (
        isinstance(v, list | tuple)
        and all(hasattr(x, "get_params") and not isinstance(x, type) for x in v)
    ),
)
_JOBS = _number("a number of threads, or -1 for all", lambda v: v != 0, Integral)
_PATH = _Rule("a path", lambda v: isinstance(v, str | Path))
_LABELS = _Rule("a list of labels", lambda v: isinstance(v, list | tuple) or hasattr(v, "tolist"))
_SCHEDULER = _Rule(
    "a Dask address or client", lambda v: isinstance(v, str) or hasattr(v, "get_executor")
)
_DEVICE = _Rule(
    "auto, cpu, cuda, or a numbered device such as cuda:1",
    lambda v: isinstance(v, str) and bool(re.fullmatch(r"auto|cpu|cuda(:\d+)?", v)),
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Config:
    """The methods' own settings. A field left at None is chosen from the data and the effort.

    A setting that the chosen method has no use for gives a warning.

    Attributes:
        template: The shape that the widths apply to: `mlp` on tables; `lenet`, `resnet` or,
            for methods that do not search, `resnet50` on images.
        widths: Multiples of the template's base width. `nas` chooses among them for each
            layer, and `auto` one for its student. The other methods take exactly one.
        activations: Names of activation functions, chosen likewise.
        kernels: Odd kernel sizes, chosen likewise.
        bayesian_layers: How many layers, counted back from the output, are variational.
        max_depth: Residual blocks before pruning.
        draws: Frozen weight draws or dropout masks of each network.
        members: Networks in an ensemble, or folds of `auto`.
        dropout: Share of hidden units dropped.
        noise: Whether regression noise depends on the `input` or is `constant`.
        precision: Of a backbone's matrix products: `float32` or `int8`.
        alpha: The search's penalty on variance over draws at ordinary rows.
        gamma: The search's reward for variance over draws at outliers.
        beta: What is added to the VAE's latent standard deviation to make outliers.
        cost_weight: The search's penalty on the logarithm of a network's cost.
        outlier_weight: How strongly `auto` and `nas` train against outliers, on images.
        controller: The controller's gradient: `score` function, or straight-through `gate`.
            Or no controller, but `random` search at the same cost. Naming this or
            another of the controller's settings gives `auto` that search in place of a student.
        controller_rate: Adam's rate for the controller.
        warm_up: Share of the search before the controller starts to learn.
        exploration_noise: The factor in the paper's fading noise on the controller's choices,
            which then replaces our own way to explore; 0 for no exploration.
        kl_weight: Tempers the weights' KL term; 1 is the true bound.
        skips: Whether a block adds to its input or replaces it.
        depth_prior: `uniform`, or `decaying` in proportion to 0.85 ** depth.
        depth_objective: Train on the `elbo` or on the `marginal` likelihood.
        depth_posterior: Predict with the `variational` posterior or the `exact` one.
        prune: Drop the blocks past the posterior's `mode`, its `mean`, or the first depth
            that is `near_max`, within 95% of the mode's probability. Or past the first depth
            that does as well on the `validation` rows, which is the default for your own network.
        epochs: Passes over the training rows in a whole stage; a rung of a halving takes a share.
            On images the search and its VAE take half the batch size, unless the effort is `paper`.
        learning_rate: Adam's peak rate for the weights. Muon's is in proportion.

    Examples:
        >>> Config(max_depth=5, widths=[0.5, 1])
        Config(widths=(0.5, 1), max_depth=5)
    """

    template: str | None = _setting(_one_of(TEMPLATES))
    widths: Sequence[float] | None = _setting(_list_of(_POSITIVE))
    activations: Sequence[str] | None = _setting(_list_of(_one_of(ACTIVATIONS)))
    kernels: Sequence[int] | None = _setting(_list_of(_ODD))
    bayesian_layers: int | None = _setting(_whole(0))
    max_depth: int | None = _setting(_whole(0))
    draws: int | None = _setting(_whole(1))
    members: int | None = _setting(_whole(1))
    dropout: float | None = _setting(_RATE)
    noise: Noise | None = _setting(_one_of(get_args(Noise)))
    precision: str | None = _setting(_one_of(["float32", "int8"]))
    alpha: float | None = _setting(_NOT_NEGATIVE)
    gamma: float | None = _setting(_NOT_NEGATIVE)
    beta: float | None = _setting(_NOT_NEGATIVE)
    cost_weight: float | None = _setting(_NOT_NEGATIVE)
    outlier_weight: float | None = _setting(_NOT_NEGATIVE)
    controller: ControllerKind | None = _setting(_one_of(get_args(ControllerKind)))
    controller_rate: float | None = _setting(_POSITIVE)
    warm_up: float | None = _setting(_RATE)
    exploration_noise: float | None = _setting(_NOT_NEGATIVE)
    kl_weight: float | None = _setting(_NOT_NEGATIVE)
    skips: bool | None = _setting(_BOOLEAN)
    depth_prior: DepthPrior | None = _setting(_one_of(get_args(DepthPrior)))
    depth_objective: DepthObjective | None = _setting(_one_of(get_args(DepthObjective)))
    depth_posterior: DepthPosterior | None = _setting(_one_of(get_args(DepthPosterior)))
    prune: PruningRule | None = _setting(_one_of(get_args(PruningRule)))
    epochs: int | None = _setting(_whole(1))
    learning_rate: float | None = _setting(_POSITIVE)

    def __post_init__(self) -> None:
        _check_settings(self)
        for name, value in vars(self).items():
            object.__setattr__(self, name, _plain(value))

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{k}={v!r}' for k, v in self.to_json().items())})"

    def to_json(self) -> dict[str, Any]:
        """The fields that are set."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    @classmethod
    def from_json(cls, settings: dict[str, Any]) -> Self:
        """The inverse of `to_json`."""
        known = [setting.name for setting in fields(cls)]
        if unknown := [name for name in settings if name not in known]:
            raise InputError(f"There is no setting {unknown[0]!r}. Choose from {', '.join(known)}.")
        return cls(**settings)

    @classmethod
    def from_toml(cls, path: str | Path) -> Self:
        """Read a file of lines such as `max_depth = 5`."""
        try:
            settings = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        except ValueError as error:
            raise InputError(
                f"{path} is not TOML ({error}). Write lines such as: max_depth = 5"
            ) from error
        return cls.from_json(settings)


def is_onnx(network: object) -> bool:
    """Whether this is an ONNX model, or the path of one."""
    return isinstance(network, str | os.PathLike) or hasattr(network, "opset_import")


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """An estimator's parameters, as the fitting code takes them."""

    method: str = _setting(_one_of([*METHODS, "wrap"]), "auto")
    effort: str = _setting(_one_of(EFFORTS), "standard")
    time_limit: float | None = _setting(_duration("seconds"))
    max_latency_ms: float | None = _setting(_duration("milliseconds"))
    coverage: float = _setting(_SHARE, 0.9)
    false_alarm: float | None = _setting(_RATE)
    config: Config = _setting(_Rule("a dubito.Config", lambda v: isinstance(v, Config)), Config())
    augment: str | Sequence[str] = _setting(_AUGMENT, "auto")
    device: str = _setting(_DEVICE, "auto")
    n_jobs: int | None = _setting(_JOBS)
    scheduler: Any = _setting(_SCHEDULER)
    checkpoint_dir: str | Path | None = _setting(_PATH)
    bounds: Literal["auto"] | tuple[float | None, float | None] = "auto"
    network: Any = None  # the user's own `torch.nn.Module`, or an ONNX model
    classes: Sequence[Any] | None = _setting(_LABELS)  # in the order of its logits
    tokenizer: Any = None
    processor: Any = None
    teachers: Sequence[Any] = _setting(_ESTIMATORS, ())
    seed: int | None = None  # None takes the checkpoint's seed, or else a fresh one

    def __post_init__(self) -> None:
        _check_settings(self)
        if self.network is None and self.method == "wrap":
            raise InputError("Method 'wrap' needs your trained module or ONNX file: give network.")
        if is_onnx(self.network) and self.method != "wrap":
            raise InputError("An ONNX file cannot be trained. Use method 'wrap', or give a module.")
        for name in ("classes", "tokenizer", "processor"):
            if self.network is None and getattr(self, name) is not None:
                raise InputError(f"{name} is for your own network. Give network, or leave it out.")
        object.__setattr__(self, "augment", _plain(self.augment))
        object.__setattr__(self, "bounds", _checked_bounds(self.bounds))

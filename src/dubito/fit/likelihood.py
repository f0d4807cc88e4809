"""Choosing the likelihood that suits a target, before any network is trained.

A target that looks Gaussian gets the Gaussian at no cost. For any other, quick models stand in for
the network, and each likelihood is judged on rows that they did not see.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy import optimize, stats
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import RidgeCV
from torch import Tensor

from dubito.anonymity import shared_moments, shared_quantile
from dubito.arrays import Bools, Floats, Ints
from dubito.config import FitOptions
from dubito.data.numbers import ExposureColumn
from dubito.data.splits import assign_folds
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.fit.run import Run
from dubito.nn.embedding import TableEmbedding
from dubito.nn.inputs import TableTensors
from dubito.nn.likelihoods import Categorical, Gaussian, Histogram, Likelihood, Rate
from dubito.predictive.gaussian import TargetTransform
from dubito.predictive.histogram import Bins
from dubito.predictive.mixture import Components
from dubito.predictive.rates import Portfolio
from dubito.predictive.value_task import (
    UNBOUNDED,
    Bounds,
    atoms_of,
    clipped,
    described,
    found_bounds,
)

# Each is made from the training set and the bounds. Checkpoints record the names, so reuse none.
_FOR_NUMBERS: dict[str, Callable[[TrainingSet, Bounds], Likelihood]] = {
    "gaussian": lambda data, bounds: Gaussian(_standardising(data.targets), bounds),
    "asinh": lambda data, bounds: Gaussian(_asinh_transform(data.targets), bounds),
    "histogram": lambda data, bounds: Histogram(
        Bins.fit(data.targets, data.weights, bounds), bounds
    ),
}

_LEAST_SKEW = 1.0  # below this, input-dependent noise does as well as a transform
_LEAST_KURTOSIS = 3.0  # in excess of a Gaussian's
_LEAST_SPILL = 0.05  # of a Gaussian with the target's moments, beyond a bound
_LEAST_GAIN = 0.1  # nats per row for the transform, under a linear model
_MARGIN = 0.015  # of the Gaussian's CRPS, by which another likelihood must beat it
_MOSTLY_NOISE = 0.6  # of the CRPS without inputs
_SCALES = (1e-100, 1e100)  # between which a target can be squared
_FEWEST_ROWS, _MOST_ROWS, _MOST_CELLS = 100, 2_000, 1_000_000
_FOLDS, _TREES = 3, 16
_ROWS_OF_A_PORTFOLIO, _LARGE_COUNT = 20_000, 10

PENALTIES = np.logspace(4, -2, 7)
"""Among which a linear model chooses: the precision of a Gaussian prior on its weights."""


def standard_likelihood(data: TrainingSet) -> Likelihood:
    """The one that the papers use."""
    if isinstance(data.target, Labels):
        return Categorical(len(data.target.classes))
    if np.ptp(data.targets) == 0:
        raise InputError(
            f"Every target is {data.targets[0]:g}, so there is nothing to learn. "
            "Check that the right column is the target."
        )
    return Gaussian(_standardising(data.targets))


def plain_likelihood(data: TrainingSet, options: FitOptions) -> Likelihood:
    """For a network whose output already stands for the target: no transform, and no bins."""
    standard = standard_likelihood(data)
    if isinstance(standard, Gaussian):
        return replace(standard, bounds=_bounds(data.targets, options))
    if options.bounds != "auto":
        raise InputError("bounds are for a regressor, and this is a classifier. Omit them.")
    return standard


def choose_likelihood(
    data: TrainingSet, options: FitOptions, calibrating: Callable[[], Ints], run: Run
) -> Likelihood:
    """`calibrating` gives the rows that must have no say. A resumed fit keeps its first choice."""
    if isinstance(data.target, Labels):
        return plain_likelihood(data, options)
    columns = data.schema.table.used if data.schema.table else ()
    if exposure := next((each for each in columns if isinstance(each, ExposureColumn)), None):
        if options.bounds not in ("auto", (0, None)):
            raise InputError(
                "A mean that is in proportion to an exposure has no bounds. Omit them."
            )
        return Rate(_portfolio(data, exposure))
    bounds, checkpoints = _bounds(data.targets, options), run.checkpoints
    if checkpoints and checkpoints.likelihood:
        name = checkpoints.likelihood
    elif options.effort == "paper" or _looks_gaussian(data.targets, bounds):
        name = "gaussian"
    else:
        name = _best(data, np.setdiff1d(np.arange(len(data)), calibrating()), bounds, run)
    if name not in _FOR_NUMBERS:
        raise InputError(f"The checkpoint has the unknown likelihood {name!r}. Upgrade dubito.")
    if checkpoints:
        checkpoints.keep_likelihood(name)
    return _FOR_NUMBERS[name](data, bounds)


def _portfolio(data: TrainingSet, column: ExposureColumn) -> Portfolio:
    """Of counts or of amounts. Whole numbers may be amounts too, if that makes them likelier."""
    y, unit, table = data.targets, column.scaling.scale, data.inputs.table
    assert table is not None
    exposures = table.numbers[:, table.layout.exposure].astype(np.float64)
    total, exposure = (shared_moments(each, data.weights)[0] for each in (y, exposures))
    # Blurring may round a total of one claim down to nothing.
    mean = (total or 2.0 ** np.floor(np.log2(np.average(y, weights=data.weights)))) / exposure
    rows = np.argsort(y, kind="stable")[:: -1 - len(y) // _ROWS_OF_A_PORTFOLIO]

    def fitted(power: float, start: Sequence[float]) -> tuple[Portfolio, float]:
        def loss(logs: Floats) -> float:
            outputs = [np.zeros(()), exposures[rows], *np.zeros(len(logs))]
            fits = Portfolio(unit, mean, logs, power).claims(outputs).log_prob(y[rows])
            return -float(np.average(fits, weights=data.weights[rows]))

        # A spread that starts too small has no gradient to grow by.
        limits = [*[(-12, 12)] * (len(start) > 1), *[(-3, 2)] * min(len(start), 2)]
        best = optimize.minimize(loss, start, method="L-BFGS-B", bounds=limits)
        return Portfolio(unit, mean, best.x.round(2), power), best.fun

    claims = -np.log((np.count_nonzero(y == 0) + 0.5) / (len(y) + 1))
    amounts, loss = fitted(1.5 if y.min() == 0 else 2.0, [np.log(claims), 0, 0])
    if (y != np.round(y)).any():
        return amounts
    counts, loss_as_counts = fitted(1.0, [0])
    # On a few small numbers a density can spike, and would win for that alone.
    is_large = np.median(y[y > 0]) >= _LARGE_COUNT
    return amounts if is_large and loss_as_counts - loss > _LEAST_GAIN * np.mean(y > 0) else counts


def _bounds(y: Floats, options: FitOptions) -> Bounds:
    if isinstance(options.bounds, str):
        return UNBOUNDED if options.effort == "paper" else found_bounds(y)
    if outside := int((clipped(y, options.bounds) != y).sum()):
        raise InputError(
            f"bounds says that the target is {described(options.bounds)}, but it runs from "
            f"{y.min():g} to {y.max():g}, with {outside:,} of its values outside. Widen the "
            "bounds, or correct those rows."
        )
    return options.bounds


def _looks_gaussian(y: Floats, bounds: Bounds) -> bool:
    """No skew, no heavy tails, no spike, and nothing pressed against a bound."""
    transform = _standardising(y)
    z, atoms = transform.forward(y), atoms_of(y)
    spills = [
        stats.norm.sf(abs(transform.forward(np.array(end)))) for end in bounds if end is not None
    ]
    # A rating's middle values are all common, but none stands out from its neighbours.
    is_rating = np.isin(y, atoms).mean() > 0.5 and len(atoms) > 2
    return bool(
        abs(stats.skew(z)) <= _LEAST_SKEW
        and stats.kurtosis(z) <= _LEAST_KURTOSIS
        and max(spills, default=0) <= _LEAST_SPILL
        and (is_rating or not len(atoms))
    )


def _best(data: TrainingSet, rows: Ints, bounds: Bounds, run: Run) -> str:
    """By the continuous ranked probability score, which a spike in a density cannot game."""
    y = data.targets
    has_atoms = len(atoms_of(y)) > 0
    # A logarithm would stretch the values near an atom, and then the moments have no limit.
    gaussian = "gaussian" if has_atoms else _better_gaussian(data, rows)
    most = np.clip(_MOST_CELLS // max(data.inputs.columns, 1), _FOLDS * _FEWEST_ROWS, _MOST_ROWS)
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:most])
    if (
        len(rows) < _FEWEST_ROWS
        or len(np.unique(data.groups[rows])) < _FOLDS
        or not _SCALES[0] < np.ptp(y) < _SCALES[1]
        # Nothing quick can tell how sharp a network on pixels will be.
        or (data.inputs.table is None and not has_atoms)
        or run.is_late()
    ):
        return gaussian
    names = [gaussian, "histogram"]
    candidates = [_FOR_NUMBERS[name](data, bounds) for name in names]
    fold = assign_folds(data.groups[rows], None, _FOLDS, np.random.default_rng(0))
    folds = fold == np.arange(_FOLDS)[:, None]
    guesses = _out_of_fold(data, rows, folds, candidates)
    if run.is_late():
        return gaussian
    scores = np.array([_held_out_crps(each, data, rows, folds, guesses) for each in candidates])
    ordered = np.sort(y[rows])
    no_inputs = ordered @ (2 * np.arange(len(rows)) + 1 - len(rows)) / len(rows) ** 2  # its CRPS
    noise = 1.0 if has_atoms or not no_inputs else max(np.nanmin(scores) / no_inputs, _MARGIN)
    if gaussian == "asinh" and noise > _MOSTLY_NOISE:
        scores[0] *= 1 + _MARGIN  # its mean would rest on the shape of a tail, so it loses a tie
    else:  # with little noise, a network may outdo the bins' widths, but an atom's bin has none
        scores[0] *= 1 - _MARGIN / noise * np.isin(y, atoms_of(y), invert=True).mean()
    return names[int(np.nanargmin(scores))]


def _out_of_fold(
    data: TrainingSet, rows: Ints, folds: Bools, candidates: Sequence[Likelihood]
) -> Tensor:
    """[row, guess and 1] the predictions of a ridge and of extra trees, in each encoding."""
    guesses = np.zeros((len(rows), 2 * len(candidates)))
    if data.inputs.table is not None:
        x = _features(data, rows)
        z = np.column_stack([each.encode(data.targets[rows]).cpu().numpy() for each in candidates])
        tried = min(x.shape[1], _TREES)  # columns at each split
        for held in folds:
            trees = ExtraTreesRegressor(
                _TREES, min_samples_leaf=3, max_features=tried, random_state=0
            )
            models = (model.fit(x[~held], z[~held]) for model in (RidgeCV(PENALTIES), trees))
            # One row that the ridge carries far out would otherwise decide, through a sinh.
            ends = z[~held].min(axis=0), z[~held].max(axis=0)
            guesses[held] = np.hstack([model.predict(x[held]).clip(*ends) for model in models])
    return torch.from_numpy(np.column_stack([guesses, np.ones(len(rows))]))


def _held_out_crps(
    likelihood: Likelihood, data: TrainingSet, rows: Ints, folds: Bools, guesses: Tensor
) -> float:
    """Of outputs that are linear in the `guesses`, trained on the other folds by its own loss."""
    y, weights = data.targets[rows], data.weights[rows]
    with torch.device("cpu"), torch.enable_grad():
        targets, counted = likelihood.encode(y).double(), torch.from_numpy(~folds * weights)
        heads = torch.zeros(_FOLDS, guesses.shape[1], likelihood.n_outputs, dtype=torch.float64)
        optimiser = torch.optim.LBFGS(
            [heads.requires_grad_()], max_iter=40, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            optimiser.zero_grad()
            fit = (counted * likelihood.log_prob(guesses @ heads, targets)).sum()
            total: Tensor = (0.5 * heads[:, :-1].square().sum() - fit) / counted.sum()
            total.backward()
            return total.detach()

        optimiser.step(loss)
    outputs = (guesses @ heads.detach()).numpy()[folds.argmax(axis=0), np.arange(len(rows))]
    mixture = likelihood.task(data.target).mixture(Components(outputs[None], np.ones(1)))
    return float(np.average(mixture.losses(y)["crps"], weights=weights))


def _better_gaussian(data: TrainingSet, rows: Ints) -> str:
    """In a logarithm-like transform, if that makes a skewed target likelier under a ridge."""
    linear = _standardising(data.targets)
    is_skewed = abs(stats.skew(linear.forward(data.targets))) > _LEAST_SKEW
    # In a transform the mean depends on the noise too, so a monotone location would not be enough.
    if not is_skewed or data.inputs.table is None or any(data.inputs.table.layout.directions):
        return "gaussian"
    rows = rows[:: 1 + len(rows) // _MOST_ROWS]
    x, y = _features(data, rows), data.targets[rows]

    def log_likelihood(transform: TargetTransform) -> float:
        ridge = RidgeCV(PENALTIES).fit(x, transform.forward(y))
        left_out_mse = max(-float(ridge.best_score_), 1e-12)
        return float(transform.log_jacobian(y).mean() - 0.5 * np.log(left_out_mse))

    gain = log_likelihood(_asinh_transform(data.targets)) - log_likelihood(linear)
    return "asinh" if gain > _LEAST_GAIN else "gaussian"


def _standardising(y: Floats, knee: float | None = None) -> TargetTransform:
    mean, std = shared_moments(y if knee is None else np.arcsinh(y / knee))
    return TargetTransform(mean, std or abs(mean) or 1.0, knee)


def _asinh_transform(y: Floats) -> TargetTransform:
    # The knee lies among the values: far below a cluster of zeros, it would spike on them.
    knee = shared_quantile(np.abs(y), 0.05) or shared_quantile(np.abs(y[y != 0]), 0.5)
    return _standardising(y, knee)


def _features(data: TrainingSet, rows: Ints) -> Floats:
    assert data.inputs.table is not None
    table = data.inputs.table.take(rows)
    features: Floats = TableEmbedding(table, bins=0)(TableTensors.of(table)).double().cpu().numpy()
    return features

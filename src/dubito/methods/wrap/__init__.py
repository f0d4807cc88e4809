"""Calibration, uncertainty and novelty around a trained network, whose weights stay as they are.

A module is exported once, and is from then on an ONNX file like any other. The rows pass through
it once, and all else is learnt from what they gave. PyTorch is imported only for that export.
"""

import pickle
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.random import Generator

from dubito.anonymity import shared_moments
from dubito.architecture import Architecture, Layer
from dubito.arrays import Array, Floats, Ints
from dubito.config import FitOptions, is_onnx
from dubito.data.encoded import Encoded, chunks, refusing_length
from dubito.data.splits import assign_folds
from dubito.data.targets import Labels
from dubito.data.tensors import input_names
from dubito.data.training import TrainingSet
from dubito.errors import InputError, gist, warn
from dubito.fit import outputs as meanings
from dubito.fit.intake import load_onnx
from dubito.fit.partition import partition_in_time
from dubito.methods.wrap.posterior import (
    ClassHead,
    Head,
    Posterior,
    Tail,
    ValueHead,
    standard_draws,
    standardised,
)
from dubito.methods.wrap.trunk import Inside, Trunk, example_of
from dubito.predictive.classification import Classification
from dubito.predictive.gaussian import Regression, TargetTransform
from dubito.predictive.mixture import ClassMixture, Components, fit_temperature
from dubito.predictive.novelty.detector import FOLDS
from dubito.predictive.task import Task
from dubito.predictive.value_task import found_bounds
from dubito.progress import Progress
from dubito.runtime.calibrating import assemble
from dubito.runtime.labelled import HeldOut
from dubito.runtime.model import Model
from dubito.runtime.network import FrozenNetwork, finite, joined
from dubito.runtime.record import FitRecord

_DRAWS = 10
_MOST_ROWS = 5_000  # that the posterior and the temperature are fitted to
_JUDGED_ROWS = 256  # that may show another order of the logits
_UNSEEN = "Coverage and the scores hold only if the network has never seen these rows."


def wrap(data: TrainingSet, options: FitOptions, progress: Progress) -> tuple[Model, HeldOut]:
    """Every row calibrates or, if they have times, the latest."""
    _warn_of_unused(options)
    seed = secrets.randbits(32) if options.seed is None else int(options.seed)
    rng, notes = np.random.default_rng(seed), [_UNSEEN]
    progress.update("export", 0.0)
    trunk, data = _trunk(data, options)
    progress.update("export", 1.0)
    seen = _passed(trunk, data.inputs, progress, "pass over the rows")
    for lookup, missed in zip(trunk.anatomy.lookups, seen.misses, strict=True):
        meanings.check_indices(missed, data.kept, lookup.low, lookup.high)
    if not (is_finite := np.isfinite(seen.outputs).all(axis=1)).all():
        row = data.kept[is_finite.argmin()] + 1
        raise InputError(
            f"The network's answer for row {row:,} of X is not finite. Check that row."
        )
    known_bad = data.unfamiliar and _passed(trunk, data.unfamiliar, progress, "unfamiliar rows")

    progress.update("calibration", 0.0)
    held_out = HeldOut(np.arange(len(data)), None)
    if data.times is not None:
        strata = data.target.strata(data.targets)
        held_out = partition_in_time(data.times, data.groups, strata, 1, rng).held_out
    rows = rng.permutation(len(data))[:_MOST_ROWS]
    if isinstance(data.target, Labels):
        logits, own_classes = seen.outputs.shape[1], trunk.anatomy.classes
        data, order = meanings.with_classes(data, options, logits, own_classes)
        head, task, error = _for_classes(data, options, seen.outputs, order, rows, rng)
    else:
        head, task, error = _for_numbers(data, options, seen.outputs, rng)
    if error >= meanings.TRAINED_ERROR:
        warn(
            "On these rows the network does hardly better than a constant. Check that X has the "
            "layout and the scale that it was trained on, and y its order of classes or its units."
        )
    moments = None if trunk.has_last_layer else _moments(seen.last)
    features = standardised(seen.last, moments)
    posterior, variances = _cross_fitted(head, seen.outputs, features, data, rows, rng)
    if isinstance(head, ClassHead):
        own = rng.permutation(held_out.rows)[:_MOST_ROWS]
        head = _tempered(head, seen.outputs[own], variances[own], data, own)
    elif head.noise.power:
        notes.append(f"The network's second output was read as its {head.noise.name}.")
    tail = Tail(head, posterior, moments, trunk.anatomy.stripped)

    def results(inside: Inside, variances: Floats | None = None) -> dict[str, Any]:
        outputs, last = tail(inside.outputs, inside.last, variances)
        return {"outputs": outputs, "features": np.hstack([*inside.for_novelty(), last])}

    known: list[Any] = [(data.inputs, seen, variances)]
    known += [(data.unfamiliar, known_bad, None)] if known_bad else []
    groups = tuple(part.shape[1] for part in (*seen.for_novelty(), seen.last))
    shares = np.full(len(head.draws), 1 / len(head.draws))
    network = FrozenNetwork(trunk.graph(results), shares, 1, groups)
    hidden = (layer for layer in trunk.anatomy.layers if layer != trunk.anatomy.last)
    layers = tuple(Layer(trunk.width(layer), "-") for layer in hidden)
    for note in notes:
        progress.note(note)
    model = assemble(
        data,
        _Remembered(network.graph, shares, 1, groups, recall=_recall(known, results)),
        architecture=Architecture(layers=layers, bayesian_layers=1),
        task=task,
        held_out=held_out,
        record=FitRecord(
            method="wrap",
            effort=options.effort,
            seed=seed,
            rows=len(data),
            repeated_rows=data.repeated_rows,
            pretrained="network",
            notes=(*data.notes, *notes),
        ),
        coverage=options.coverage,
        false_alarm=options.false_alarm,
        calibrate_spread=isinstance(head, ValueHead),  # another temperature could change a label
    )
    progress.update("calibration", 1.0)
    model = replace(model, network=network, module=pickle.dumps(tail))
    if (limit := options.max_latency_ms) is not None and (took := model.latency_ms()) > limit:
        warn(f"The model took {took:.3g} ms for one row, over max_latency_ms={limit:g}.")
    return model, held_out


@dataclass(frozen=True, eq=False)
class _Remembered(FrozenNetwork):
    """Calibration goes over the rows several times, and finds them here as the graph gives them."""

    recall: Callable[[Encoded], dict[str, Any]] = field(kw_only=True)

    def run(self, inputs: Encoded) -> tuple[Components, Floats]:
        outputs, features = map(finite, self.recall(inputs).values())
        return self.components(outputs), features


def _recall(known: list[Any], results: Callable[..., Any]) -> Callable[[Encoded], dict[str, Any]]:
    """Any rows that were taken from the `known` inputs still share their stored values."""
    stores = {}
    for inputs, inside, variances in known:
        positions = inputs.take(slice(None)).chosen
        places = np.zeros(positions.max() + 1, int)
        places[positions] = np.arange(len(positions))
        stores[id(inputs.values)] = places, inside, variances

    def recall(inputs: Any) -> Any:
        places, inside, variances = stores[id(inputs.values)]
        rows = places[inputs.take(slice(None)).chosen]
        return results(inside.take(rows), None if variances is None else variances[rows])

    return recall


def _warn_of_unused(options: FitOptions) -> None:
    names = ("time_limit", "checkpoint_dir", "scheduler", "teachers")
    unused = [name for name in names if getattr(options, name)]
    unused += ["effort"] * (options.effort != FitOptions.effort)
    unused += ["n_jobs"] * bool(options.n_jobs and is_onnx(options.network))  # it limits the export
    unused += ["augment"] * (options.augment not in ("auto", "none"))
    unused += ["device"] * options.device.startswith("cuda")
    if unused := [*unused, *sorted(options.config.to_json().keys() - {"draws"})]:
        warn(f"Method 'wrap' trains nothing, so it has no use for {', '.join(unused)}.")


def _trunk(data: TrainingSet, options: FitOptions) -> tuple[Trunk, TrainingSet]:
    """The network, and the rows under the schema that its export allows."""
    if not is_onnx(options.network):
        from dubito.methods.wrap.module import exported_trunk

        return exported_trunk(data, options)
    model, example = load_onnx(options.network), example_of(data.inputs)
    try:
        names, has_classes = input_names(data.schema), isinstance(data.target, Labels)
        trunk = Trunk(model, example, names, has_classes=has_classes)
        alone, together = trunk(example.take(slice(1))).outputs, trunk(example).outputs
        if not np.allclose(alone, together[:1], atol=1e-3 * abs(together).max(), equal_nan=True):
            raise ValueError("its answer for a row depends on the other rows of its batch")
    except InputError:
        raise
    except Exception as error:  # the errors of ONNX and ONNX Runtime share no other base
        raise InputError(
            f"The ONNX model cannot be wrapped: {gist(error)}. It must take any number of rows "
            "like those of X, and use only standard operators, with no loop or branch."
        ) from error
    return trunk, data


def _passed(trunk: Trunk, inputs: Encoded, progress: Progress, stage: str) -> Inside:
    parts, done = list[Any](), 0
    for chunk in chunks(inputs):
        with refusing_length(chunk):
            parts.append(tuple(trunk(chunk)))
        progress.update(stage, (done := done + len(chunk)) / len(inputs))
    return Inside(*joined(parts))


def _for_classes(
    data: TrainingSet, options: FitOptions, outputs: Floats, order: Ints, rows: Ints, rng: Generator
) -> tuple[Head, Task[Any], float]:
    """The head, the task, and the loss over a constant's. `order` [class] has each one's logit."""
    if options.bounds != "auto":
        raise InputError("bounds are for a regressor, and this is a classifier. Omit them.")
    assert isinstance(data.target, Labels)
    head = ClassHead.of(outputs, order, options.config.draws or _DRAWS, rng)
    logits, labels = head.logits(outputs[rows]), data.targets[rows]
    judged = slice(_JUDGED_ROWS)
    meanings.checked_order(logits[judged], labels[judged], data.target, order, options)
    divisor, error = meanings.logit_scale(logits, labels, is_fixed=True)
    task = Classification(data.target.classes, grades=data.target.grades)
    return head.tempered(divisor), task, error


def _for_numbers(
    data: TrainingSet, options: FitOptions, outputs: Floats, rng: Generator
) -> tuple[Head, Task[Any], float]:
    """As `_for_classes`."""
    meanings.check_numbers(options, outputs.shape[1])
    if not np.ptp(y := data.targets):
        raise InputError(f"Every target is {y[0]:g}. Check that the right column is the target.")
    centre, scale = shared_moments(y)
    transform = TargetTransform(centre, scale or abs(centre) or 1.0)
    bounds = found_bounds(y) if options.bounds == "auto" else options.bounds
    task = Regression(transform, bounds=bounds)
    task.check_bounds(y)
    errors = transform.forward(y) - transform.forward(outputs[:, 0])
    readings = [meanings.CONSTANT, *meanings.READINGS * (outputs.shape[1] == 2)]
    noise = meanings.Noise.fit(outputs[:, -1], errors, data.weights, readings)
    if outputs.shape[1] == 2 and not noise.power:
        warn("The network's second output tells nothing of its errors, so the noise is constant.")
    head = ValueHead(transform, noise, standard_draws(options.config.draws or _DRAWS, 1, rng))
    return head, task, float(np.average(errors**2, weights=data.weights))


def _tempered(
    head: ClassHead, outputs: Floats, variances: Floats, data: TrainingSet, rows: Ints
) -> ClassHead:
    """At the temperature that suits these rows, once their `variances` have flattened them."""
    flattening = head.flattening(variances)
    usual = float(np.exp(np.log(flattening).mean()))  # the temperature has a prior around 1
    raw = ClassMixture((head.logits(outputs) * usual / flattening)[None], np.ones(1))
    return head.tempered(fit_temperature(raw, data.targets[rows], data.weights[rows]) / usual)


def _moments(columns: Floats) -> Floats:
    """[2, column] the mean and the standard deviation."""
    known = (column[np.isfinite(column)].astype(np.float64) for column in columns.T)
    means, stds = np.transpose([shared_moments(x) if len(x) else (0.0, 1.0) for x in known])
    return np.stack([means, np.where(stds > 1e-6 * abs(means), stds, 1)]).astype(np.float32)


def _cross_fitted(
    head: Head, outputs: Floats, features: Floats, data: TrainingSet, rows: Ints, rng: Generator
) -> tuple[Posterior, Array]:
    """The posterior from these `rows`, and [row, 1] each row's variance under one without it.

    A row's own curvature would give it less variance than the new rows that it stands for.
    """
    if isinstance(head, ClassHead):
        head = _tempered(head, outputs[rows], np.zeros((1, 1)), data, rows)
    locations, curvatures = head.curved(outputs[rows])
    curvatures = curvatures * data.weights[rows]
    posterior = Posterior.fit(features[rows], locations, curvatures)
    variances, groups = posterior(features), np.unique(data.groups[rows], return_inverse=True)[1]
    fold = assign_folds(groups, None, min(FOLDS, int(groups.max()) + 1), rng)
    for own in fold == np.unique(fold)[:, None]:
        others = features[rows[~own]], locations[~own], curvatures[~own] / (1 - own.mean())
        variances[rows[own]] = Posterior.fit(*others)(features[rows[own]])
    return posterior, variances

"""The main job, which the estimators and the `fit` command share: rows in, a whole model out."""

import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from dubito.arrays import Array
from dubito.config import Config, FitOptions
from dubito.data.encoded import Encoded
from dubito.data.images.features import FeatureSchema
from dubito.data.images.schema import ImageSize, backbone_advice, checked_size
from dubito.data.inputs import Extractor, Reader, as_raw, for_own_network
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.data.vocabulary import marker_list
from dubito.display import Verbosity, column_table
from dubito.errors import InputError, require
from dubito.findings import Findings
from dubito.findings.leaks import find_leaks, leak_warnings
from dubito.findings.neglect import held_out_neglect
from dubito.predictive.policy import warn
from dubito.progress import Progress
from dubito.runtime.calibrating import Sample
from dubito.runtime.labelled import Counting, labelled
from dubito.runtime.model import HeldOut, Model

_KEY = "parameters"
_MOST_COLUMNS_SHOWN = 60
_LEAST_CAUGHT = 0.5
_MOST_SHARED = 0.2  # of the calibration rows, beyond chance


@dataclass(frozen=True)
class Parameters:
    """An estimator's parameters: what the fitting code takes, and what a model file remembers."""

    options: FitOptions
    column_types: Mapping[Any, str] | None
    verbose: Verbosity
    image_size: ImageSize | None = None
    backbone: Any = None
    missing: Any = ()

    def __post_init__(self) -> None:
        require("torch")
        checked_size(self.image_size)
        if self.backbone is not None and self.options.network is not None:
            raise InputError(
                "Give network, which is adapted whole, or backbone, which stays frozen under a "
                "searched head, but not both."
            )

    @classmethod
    def checked(
        cls,
        *,
        column_types: Mapping[Any, str] | None,
        image_size: ImageSize | None,
        backbone: Any,
        config: Config | None,
        random_state: object,
        verbose: Verbosity,
        missing: Any = (),
        **others: Any,
    ) -> Self:
        """From the keywords of an estimator."""
        config = Config() if config is None else config
        options = FitOptions(config=config, seed=checked_seed(random_state), **others)
        return cls(options, column_types, verbose, image_size, backbone, missing)

    def reader(self) -> Reader:
        """What takes the training inputs. The user's own network may need them as they are."""
        if self.options.network is None:
            return as_raw
        from dubito.fit.adoption import knows_its_inputs  # needs torch

        return partial(for_own_network, is_trained=knows_its_inputs(self.options))

    def checkpoint_lock(self) -> AbstractContextManager[None]:
        """To be held from before the extractor runs until the fit ends."""
        if self.options.checkpoint_dir is None:
            return nullcontext()
        from dubito.fit.checkpoints import locked  # needs torch

        return locked(self.options.checkpoint_dir)

    def extractor(self, progress: Progress, started: float) -> Extractor | None:
        """What runs the training images through the backbone, if there is one."""
        if self.backbone is None:
            return None
        from dubito.backbones.extraction import Extraction  # needs torch
        from dubito.fit.workers import choose_device

        choose_device(self.options.device, for_images=False)  # refuses now, before the features
        return Extraction(self.backbone, self.options, progress, started)

    def attached_to(self, model: Model) -> Model:
        """The model, remembering these. A file is shared, so checkpoint and device stay out."""
        options = self.options
        stored = {
            "method": options.method,
            "effort": options.effort,
            "time_limit": _plain(options.time_limit),
            "max_latency_ms": _plain(options.max_latency_ms),
            # Pairs, since JSON would turn an array's column numbers into text.
            "column_types": [[_plain(k), v] for k, v in (self.column_types or {}).items()],
            "missing": [*map(_plain, marker_list(self.missing))],
            "false_alarm": _plain(options.false_alarm),
            "image_size": np.asarray(self.image_size).tolist(),
            "augment": options.augment,
            "bounds": options.bounds,
            "backbone": _hub_name(self.backbone),
            "config": options.config.to_json(),
            "n_jobs": _plain(options.n_jobs),
            "random_state": options.seed,
            "verbose": self.verbose,
        }
        return replace(model, settings=model.settings | {_KEY: stored})

    @staticmethod
    def stored_in(model: Model) -> dict[str, Any]:
        """The keywords of the estimator that made the model."""
        stored = model.settings.get(_KEY, {})
        config = stored.get("config")
        tuples = {name: tuple(value) for name, value in stored.items() if isinstance(value, list)}
        # A folder or a module is not at hand, but the model has its graph.
        frozen = model.schema.backbone if isinstance(model.schema, FeatureSchema) else None
        return {
            **stored,
            **tuples,
            "backbone": stored.get("backbone") or frozen,
            "column_types": dict(stored.get("column_types", ())) or None,
            "config": Config.from_json(config) if config else None,
            "coverage": model.coverage,
            "false_alarm": model.false_alarm if keeps_rate(model) else None,
        }


class FreshRows(NamedTuple):
    """Rows that no part of the network has seen, as `calibrate` takes them."""

    X: Any
    y: Any
    sample_weight: Any = None
    groups: Any = None


def keeps_rate(model: Model) -> bool:
    """Whether its rate of false alarms was stated, or comes from before that could be left out."""
    return model.settings.get(_KEY, {}).get("false_alarm", model.false_alarm) is not None


def with_rate(model: Model, false_alarm: float) -> Model:
    """The model, as if its fit had been given this rate of false alarms."""
    stored = model.settings.get(_KEY, {}) | {"false_alarm": float(false_alarm)}
    return replace(model, false_alarm=float(false_alarm), settings=model.settings | {_KEY: stored})


def train(
    data: TrainingSet,
    parameters: Parameters,
    progress: Progress,
    *,
    started: float,
    calibration: FreshRows | Literal["split"] | None = None,
    executor: Executor | None = None,
) -> tuple[Model, HeldOut]:
    """Say how the data was read, fit, and add what the report needs of the training rows."""
    fresh = _read_fresh(calibration, data) if isinstance(calibration, FreshRows) else None
    leaks = {} if isinstance(data.schema, FeatureSchema) else find_leaks(data)
    progress.note(f"{len(data):,} rows. The inputs were read as:")
    progress.note(column_table(data.schema.describe(), most=_MOST_COLUMNS_SHOWN))
    for note in (*data.notes, *leak_warnings(leaks), *backbone_advice(data.inputs)):
        progress.note(note)

    # Only a fit needs torch and scikit-learn. Both load now, where a time limit allows for it.
    from dubito.findings.baseline import compare_with_baseline
    from dubito.fit.pipeline import fit_model

    if isinstance(data.schema, FeatureSchema) and parameters.options.time_limit is not None:
        from dubito.backbones.extraction import LEAST_TIME_SHARE

        most_spent = (1 - LEAST_TIME_SHARE) * parameters.options.time_limit
        started = max(started, time.monotonic() - most_spent)
    try:
        fit = fit_model(data, parameters.options, progress, started=started)
    except KeyboardInterrupt as interrupt:
        kept = parameters.options.checkpoint_dir is not None
        advice = "call fit again with the same" if kept else "next time give a"
        interrupt.add_note(f"To resume, {advice} checkpoint_dir.")
        raise
    if fresh is not None and isinstance(data.target, Labels):  # the network may have more classes
        fresh = replace(fresh, targets=fit.model.target.encode(data.target.classes)[fresh.targets])
    data = data.with_target(fit.model.target)
    findings = Findings(*compare_with_baseline(fit.model, data, fit.held_out), leaks)
    model = parameters.attached_to(findings.attached_to(fit.model))
    if data.times is not None:
        held = data.times.values[fit.held_out.rows]
        first, last = (data.times.spell(end) for end in (held.min(), held.max()))
        progress.note(f"The held-out rows are the latest: {len(held):,} from {first} to {last}.")
        model = replace(model, settings=model.settings | {"time_column": data.times.name})
    if data.unfamiliar is not None:
        _say_what_was_caught(model, len(data.unfamiliar), progress)
    if calibration != "split" and _may_have_learnt_the_rows(model, parameters):
        # A temperature or a score from such rows would flatter it too.
        model = replace(
            model, task=model.task.with_widening(1.0), held_out_scores={}, is_calibrated=False
        )
        model = Findings(leaks=leaks).attached_to(model)
    if fresh is not None:
        model = model.recalibrated(fresh, keeps_rate=keeps_rate(model))
    for warning in (
        held_out_neglect(model.task) if model.is_calibrated else [model.why_uncalibrated]
    ):
        warn(warning)
    return model, fit.held_out


def _read_fresh(rows: FreshRows, data: TrainingSet) -> Sample:
    """Before the fit, so that a fault in them costs no time."""
    try:
        sample, _ = labelled(data.schema, data.target, Counting.of(data), *rows, whole=True)
    except InputError as error:
        raise InputError(f"In the calibration rows: {error}") from error
    own, fresh = (pd.Series(_row_hashes(rows.inputs, rows.targets)) for rows in (data, sample))
    # Where rows repeat by chance, fresh ones match those of the fit as often as they each other.
    if (share := fresh.isin(own).mean()) > own.duplicated(keep=False).mean() + _MOST_SHARED:
        raise InputError(f"{share:.0%} of the calibration rows are rows of the fit. Give others.")
    return sample


def _row_hashes(inputs: Encoded, targets: Array) -> Iterator[int]:
    for start in range(0, len(inputs), inputs.batch_size):
        rows = slice(start, start + inputs.batch_size)
        for cells in zip(targets[rows], *inputs.take(rows).feeds().values(), strict=True):
            yield hash(tuple(part.tobytes() for part in cells))


def _may_have_learnt_the_rows(model: Model, parameters: Parameters) -> bool:
    """`wrap` is for rows that the network has not seen, and a public model has seen none."""
    is_exempt = parameters.options.method == "wrap" or _hub_name(parameters.backbone) is not None
    return model.record.pretrained is not None and not is_exempt


def _say_what_was_caught(model: Model, examples: int, progress: Progress) -> None:
    share = model.held_out_scores["known_bad_caught"]
    found = (
        f"The detector caught {share:.0%} of the {examples:,} unfamiliar examples, each held out."
    )
    if share >= _LEAST_CAUGHT:
        progress.note(found)
    else:
        warn(f"{found} The rest look ordinary to it. Give more of them, or raise false_alarm.")


def checked_seed(random_state: object) -> int | None:
    """As in scikit-learn, a generator that the caller passes in is drawn from."""
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(4), "little")
    if random_state is None:
        return None
    if isinstance(random_state, Integral) and int(random_state) >= 0:
        return int(random_state)
    raise InputError(
        f"The seed (random_state) is {random_state!r}. Give a whole number of at least 0."
    )


def _hub_name(backbone: object) -> str | None:
    is_name = isinstance(backbone, str) and (
        backbone == "auto" or not Path(backbone).expanduser().is_dir()
    )
    return str(backbone) if is_name else None


def _plain(value: object) -> object:
    """A value that JSON takes."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, int | float | None) else str(value)

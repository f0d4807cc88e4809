"""The main job, which the estimators and the `fit` command share: rows in, a whole model out."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, fields, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from dubito.config import Config, FitOptions, is_onnx
from dubito.data.cells import marker_list
from dubito.data.frames import as_frame, name_list, one_per_row, paired
from dubito.data.images import ImageSize, backbone_advice, checked_size
from dubito.data.loaders import check_one_target, unstreamed
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.display import column_table
from dubito.errors import DubitoWarning, InputError, require, warn
from dubito.progress import Progress, Verbosity, progress_display
from dubito.review import Findings
from dubito.review.concerns import fit_warnings, leak_warnings
from dubito.runtime.calibrating import recalibrated
from dubito.runtime.labelled import Counting, HeldOut, Sample, labelled
from dubito.runtime.model import Model

_KEY = "parameters"  # in the model's settings
_MOST_COLUMNS_SHOWN = 60
_LEAST_CAUGHT = 0.5  # of the unfamiliar examples; below this, the fit warns
_MOST_SHARED = 0.2  # the share of calibration rows that may be rows of the fit, beyond chance


@dataclass(frozen=True)
class Parameters:
    """An estimator's parameters: what the fitting code takes, and what a model file remembers."""

    options: FitOptions
    column_types: Mapping[Any, str] | None = None
    monotone: Mapping[Any, int] | None = None
    missing: Any = ()
    image_size: ImageSize | None = None
    backbone: Any = None
    verbose: Verbosity = "auto"
    always_familiar: Any = ()

    @classmethod
    def checked(cls, *, config: Config | None, random_state: object, **given: Any) -> Self:
        """From the keywords of an estimator."""
        require("sklearn" if is_onnx(given.get("network")) else "torch")
        own = {field.name: given.pop(field.name) for field in fields(cls) if field.name in given}
        config = Config() if config is None else config
        parameters = cls(FitOptions(config=config, seed=checked_seed(random_state), **given), **own)
        checked_size(parameters.image_size)
        name_list(parameters.always_familiar, "always_familiar")
        if parameters.backbone is not None and parameters.options.network is not None:
            raise InputError(
                "Give network, which is adapted whole, or backbone, which stays frozen under a "
                "searched head, but not both."
            )
        return parameters

    def attached_to(self, model: Model) -> Model:
        """The model, remembering these. A file is shared, so checkpoint and device stay out."""
        options = self.options
        names = ("method", "effort", "time_limit", "max_latency_ms", "false_alarm", "n_jobs")
        stored = {name: _plain(getattr(options, name)) for name in names} | {
            # Pairs, since JSON would turn an array's column numbers into text.
            "column_types": [[_plain(k), v] for k, v in (self.column_types or {}).items()],
            "monotone": [[_plain(k), _plain(v)] for k, v in (self.monotone or {}).items()],
            "missing": [*map(_plain, marker_list(self.missing))],
            "always_familiar": [*map(_plain, name_list(self.always_familiar, "always_familiar"))],
            "image_size": np.asarray(self.image_size).tolist(),
            "augment": options.augment,
            "bounds": options.bounds,
            "backbone": _hub_name(self.backbone),
            "config": options.config.to_json(),
            "random_state": options.seed,
            "verbose": self.verbose,
        }
        return replace(model, settings=model.settings | {_KEY: stored})

    @staticmethod
    def stored_in(model: Model) -> dict[str, Any]:
        """The keywords of the estimator that made the model."""
        stored = model.settings.get(_KEY, {})
        return {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()} | {
            "backbone": stored.get("backbone") or model.schema.backbone,  # a folder's frozen graph
            "column_types": dict(stored.get("column_types", ())) or None,
            "monotone": dict(stored.get("monotone", ())) or None,
            "config": Config.from_json(config) if (config := stored.get("config")) else None,
            "coverage": model.coverage,
            "false_alarm": model.false_alarm if has_stated_rate(model) else None,
        }


def has_stated_rate(model: Model) -> bool:
    """Whether the user chose its rate of false alarms. In old files, every rate counts as such."""
    return model.settings.get(_KEY, {}).get("false_alarm", model.false_alarm) is not None


def with_rates(model: Model, coverage: float | None, false_alarm: float | None) -> Model:
    """The model, as if its fit had been given these. None leaves a rate as it is."""
    model = replace(model, coverage=float(model.policy(coverage, false_alarm).coverage))
    if false_alarm is None:
        return model
    stored = model.settings.get(_KEY, {}) | {"false_alarm": float(false_alarm)}
    return replace(model, false_alarm=float(false_alarm), settings=model.settings | {_KEY: stored})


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


def by_row(X: Any, seed: int | None = None, **given: Any) -> tuple[Any, dict[str, Any]]:
    """`X`, and `y` and the other values `given` for each row, checked to be in the order of `X`.

    A PyTorch `Dataset` or `DataLoader` is read now, and may supply `y`.
    """
    keeps_order = any(values is not None for values in given.values())
    X, given["y"] = unstreamed(X, given["y"], keeps_order=keeps_order, seed=seed)
    return X, paired(X, **given)


def without_role_columns(
    X: Any, given: dict[str, Any], column_types: Mapping[Any, str] | None
) -> tuple[Any, dict[str, Any]]:
    """Move the columns that `sample_weight` and `groups` name from `X` into `given`.

    One with a stated type also stays an input. `time` is read first, as it may name one of them.
    """
    roles = ("sample_weight", "groups", "time")
    named = [role for role in roles if isinstance(given.get(role), str)]
    if named in ([], ["time"]):
        return X, given
    columns = {role: one_per_row(X, given[role], role, len(X)) for role in named}
    moved = {column.name for role, column in columns.items() if role != "time"}
    return as_frame(X).drop(columns=list(moved.difference(column_types or ()))), given | columns


@dataclass(frozen=True)
class Job:
    """One fit, in two steps: `prepare` the rows, and `train` on them.

    Its methods import PyTorch and scikit-learn themselves, so that loading a model needs neither.
    """

    parameters: Parameters
    progress: Progress
    started: float  # on the clock of `time.monotonic`; a time limit counts from then

    @classmethod
    @contextmanager
    def open(cls, parameters: Parameters, started: float, verbose: Verbosity) -> Iterator[Self]:
        """Hold the lock on the checkpoint folder, and show progress, until the block ends."""
        with ExitStack() as stack:
            if parameters.options.checkpoint_dir is not None:
                from dubito.fit.checkpoints import locked

                stack.enter_context(locked(parameters.options.checkpoint_dir))
            yield cls(parameters, stack.enter_context(progress_display(verbose)), started)

    def prepare(self, X: Any, y: Any, subgroups: Any = None, **given: Any) -> TrainingSet:
        """Read the rows, through the backbone if there is one. See `TrainingSet.prepare`."""
        parameters, options = self.parameters, self.parameters.options
        inputs, given = without_role_columns(X, given, parameters.column_types)
        if parameters.backbone is not None:
            from dubito.backbones.pretrained import SentenceEncoder
            from dubito.fit.extraction import Extraction
            from dubito.fit.workers import choose_device

            choose_device(options.device, for_images=False)  # refuses now, before the features
            given["extractor"] = Extraction(
                parameters.backbone, options, self.progress, self.started
            )
            given["encoder"] = SentenceEncoder(parameters.backbone, self.progress)
        if options.network is not None:
            from dubito.fit.intake import read_inputs

            check_one_target(y)
            given["reader"] = partial(read_inputs, options)
        for name in ("column_types", "missing", "monotone", "image_size"):
            given[name] = getattr(parameters, name)
        data = TrainingSet.prepare(inputs, y, **given).with_familiar(parameters.always_familiar)
        return data.with_subgroups(X, subgroups)

    def train(self, data: TrainingSet, calibration: Any = None) -> tuple[Model, HeldOut]:
        """Say how the data was read, fit, and add what the report needs of the training rows.

        `calibration` is as in the estimators' `fit`.
        """
        from dubito.review.baseline import compare_with_baseline, find_leaks

        parameters, note = self.parameters, self.progress.note
        fresh = _calibration_rows(calibration, data, parameters.options.seed)
        leaks = {} if data.schema.backbone else find_leaks(data)
        columns = column_table(data.schema.describe(), most=_MOST_COLUMNS_SHOWN)
        note(f"{len(data):,} rows. The inputs were read as:\n{columns}")
        for sentence in (*data.notes, *leak_warnings(leaks), *backbone_advice(data.inputs)):
            note(sentence)

        with nullcontext() if fresh is None else warnings.catch_warnings():
            if fresh is not None:  # they replace the held-out rows, and warn if they too are few
                warnings.filterwarnings("ignore", r".* needs \d+ held-out rows", DubitoWarning)
            model, held_out = self._fit(data)
        model = parameters.attached_to(model)
        if data.times is not None:
            held = data.times.values[held_out.rows]
            first, last = (data.times.spell(end) for end in (held.min(), held.max()))
            note(f"The held-out rows are the latest: {len(held):,} from {first} to {last}.")
            model = replace(model, settings=model.settings | {"time_column": data.times.name})
        if data.unfamiliar is not None:
            self._say_what_was_caught(model, len(data.unfamiliar))

        # `wrap` is for rows that the network has not seen, and a public model has seen none.
        is_exempt = model.record.method == "wrap" or _hub_name(parameters.backbone)
        if model.record.pretrained is None or _is_split(calibration) or is_exempt:
            scores = compare_with_baseline(model, data.with_target(model.target), held_out)
            model = Findings(*scores, leaks).attached_to(model)
        else:  # a temperature or a score from rows that it may have learnt would be optimistic
            task = model.task.with_temperature(1.0)
            model = replace(model, task=task, held_out_scores={}, is_calibrated=False)
            model = Findings(leaks=leaks).attached_to(model)
        if fresh is not None:
            if isinstance(data.target, Labels):  # the user's network may have more classes
                numbers = model.target.encode(data.target.classes)
                fresh = replace(fresh, targets=numbers[fresh.targets])
            model = recalibrated(model, fresh, keeps_rate=has_stated_rate(model))
        for warning in fit_warnings(model):
            warn(warning)
        return model, held_out

    def _fit(self, data: TrainingSet) -> tuple[Model, HeldOut]:
        options = self.parameters.options
        if options.method == "wrap":  # which needs no PyTorch
            from dubito.methods.wrap import wrap

            return wrap(data, options, self.progress)
        from dubito.fit.pipeline import fit_model

        try:
            return fit_model(data, options, self.progress, started=self.started)
        except KeyboardInterrupt as interrupt:
            is_kept = options.checkpoint_dir is not None
            advice = "call fit again with the same" if is_kept else "next time give a"
            interrupt.add_note(f"To resume, {advice} checkpoint_dir.")
            raise

    def _say_what_was_caught(self, model: Model, examples: int) -> None:
        share = model.held_out_scores["known_bad_caught"]
        found = f"{share:.0%} of the {examples:,} unfamiliar examples"
        found = f"The detector caught {found}, each held out."
        if share >= _LEAST_CAUGHT:
            self.progress.note(found)
        else:
            warn(f"{found} The rest look ordinary to it. Give more of them, or raise false_alarm.")


def _is_split(calibration: Any) -> bool:
    return isinstance(calibration, str) and calibration == "split"


def _calibration_rows(calibration: Any, data: TrainingSet, seed: int | None) -> Sample | None:
    """The rows that `calibration` gives, if any. They are read before the fit, to fail early.

    A model file holds nothing of single rows, so `calibrate` can refuse only the whole training
    set. Here the rows are at hand, and a part of them is refused too.
    """
    if calibration is None or _is_split(calibration):
        return None
    is_listed = isinstance(calibration, tuple | list) and 2 <= len(calibration) <= 4
    X, y, *others = calibration if is_listed else (calibration, None)
    # Another seed than the fit's, or a stream that draws its rows would give the same ones again.
    X, y = unstreamed(X, y, keeps_order=y is not None, seed=None if seed is None else seed + 1)
    if y is None:
        raise InputError("calibration must be 'split', a pair (X, y), or a Dataset of such pairs.")
    try:
        sample, _ = labelled(data.schema, data.target, Counting.of(data), X, y, *others, whole=True)
    except InputError as error:
        raise InputError(f"In the calibration rows: {error}") from error
    own, fresh = pd.Series(_row_hashes(data)), pd.Series(_row_hashes(sample))
    # If rows repeat by chance, a fresh one matches about as often as a row of the fit repeats.
    if (share := fresh.isin(own).mean()) > own.duplicated(keep=False).mean() + _MOST_SHARED:
        raise InputError(f"{share:.0%} of the calibration rows are rows of the fit. Give others.")
    return sample


def _row_hashes(rows: TrainingSet | Sample) -> Iterator[int]:
    for start in range(0, len(rows.inputs), rows.inputs.batch_size):
        batch = slice(start, start + rows.inputs.batch_size)
        feeds = rows.inputs.take(batch).feeds().values()
        for cells in zip(rows.targets[batch], *feeds, strict=True):
            yield hash(tuple(part.tobytes() for part in cells))


def _hub_name(backbone: object) -> str | None:
    """The backbone's name, if it is a public model and not a folder or a module."""
    name = backbone if isinstance(backbone, str) else None
    return None if name and name != "auto" and Path(name).expanduser().is_dir() else name


def _plain(value: object) -> object:
    """A value that JSON takes."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, int | float | None) else str(value)

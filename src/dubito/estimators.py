"""`Classifier` and `Regressor`: thin scikit-learn faces of a fitted model."""

import copy
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias, final, overload

import numpy as np
import pandas as pd

from dubito.arrays import Array, Floats
from dubito.config import Config, is_onnx
from dubito.data.encoded import Schema
from dubito.data.frames import as_series, paired
from dubito.data.images import ImageSize
from dubito.data.loaders import check_one_target, unstreamed
from dubito.data.table import TableSchema, as_rows_of
from dubito.data.targets import Labels, Quantity, missing_targets
from dubito.data.training import read_weights
from dubito.errors import InputError, require
from dubito.job import Job, Parameters, by_row, checked_seed, with_rates
from dubito.predictive.classification import choose
from dubito.predictive.policy import Costs, Policy
from dubito.progress import Verbosity
from dubito.review import FALSE_ALARM
from dubito.review.evidence import Evidence
from dubito.review.shapley import explain
from dubito.runtime.calibrating import recalibrated
from dubito.runtime.file import load_model, save_model
from dubito.runtime.model import Model
from dubito.runtime.record import search_results

if TYPE_CHECKING:
    from dubito.methods.wrap.module import WrappedModule
    from dubito.nn.freezing import FittedModule
    from dubito.review.report import Report

if TYPE_CHECKING or find_spec("sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
else:  # an install for serving leaves scikit-learn out
    BaseEstimator, ClassifierMixin, RegressorMixin = (type("Base", (), {}) for _ in range(3))

FilePath: TypeAlias = str | os.PathLike[str]


@dataclass(kw_only=True, eq=False, repr=False)
class _Estimator(BaseEstimator):  # type: ignore[misc]
    """What the two estimators share. `Classifier` describes the parameters."""

    _target_type: ClassVar[type[Labels] | type[Quantity]]
    # Under scikit-learn's metadata routing, these reach `fit` with no `set_fit_request`.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True, "time": True}

    method: str = "auto"
    effort: str = "standard"
    time_limit: float | None = None
    max_latency_ms: float | None = None
    coverage: float = 0.9
    false_alarm: float | None = None
    column_types: Mapping[Any, str] | None = None
    monotone: Mapping[Any, int] | None = None
    missing: Sequence[str | float] = ()
    always_familiar: Sequence[Any] = ()
    bounds: str | tuple[float | None, float | None] = "auto"
    image_size: ImageSize | None = None
    augment: str | Sequence[str] = "auto"
    backbone: Any = None
    network: Any = None
    classes: Sequence[Any] | None = None
    tokenizer: Any = None
    processor: Any = None
    teachers: Sequence[Any] = ()
    config: Config | None = None
    device: str = "auto"
    n_jobs: int | None = None
    scheduler: Any = None
    checkpoint_dir: str | Path | None = None
    random_state: int | np.random.RandomState | np.random.Generator | None = None
    verbose: Verbosity = "auto"

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        time: Any = None,
        exposure: Any = None,
        unfamiliar: Any = None,
        calibration: Any = None,
        subgroups: Any = None,
    ) -> Self:
        """Find, train and calibrate a network.

        Args:
            X: The rows.
            y: Their targets. Rows without one are left out.
            sample_weight: The weight of each row, or the name of the column that has them.
            groups: Rows of one group stay together in every split, and count as one in the
                guarantees. A column of weights or groups is an input only if `column_types` has it.
            time: A column's name, or a date or number for each row. The latest rows then
                validate and calibrate, as suits a model for later ones.
            exposure: The column of `X` to which a regressor's mean is in proportion, such as the
                years of a policy. The target is then a count or an amount, and not a rate.
            unfamiliar: Examples of rows that must be refused, in the form of `X`. They teach the
                detector and never become a class. The share that it catches, with each held out,
                is `held_out_scores_["known_bad_caught"]`.
            calibration: The rows that calibrate, as the arguments of `calibrate`: `(X, y)`. Or
                `"split"`, if a `network` or `backbone` that came trained has seen no row of `X`.
                With neither, such a model gives no set, interval or decision until `calibrate`.
            subgroups: Names of columns. Coverage and false alarms then hold within each of their
                levels. To keep such a column from the network, `ignore` it in `column_types`.
        """
        started = monotonic()
        require("sklearn")
        from sklearn.utils.validation import column_or_1d

        parameters = Parameters.checked(**self.get_params(deep=False))
        if isinstance(y, np.ndarray) and y.shape[1:] == (1,):
            y = column_or_1d(y, warn=True)
        seed = parameters.options.seed
        X, given = by_row(X, seed, y=y, sample_weight=sample_weight, groups=groups, time=time)
        given |= {"exposure": exposure, "subgroups": subgroups}
        with Job.open(parameters, started, self.verbose) as job:
            data = job.prepare(X, target_type=self._target_type, **given)
            if unfamiliar is not None:
                examples = self._for_schema(unfamiliar, data.schema, "unfamiliar", seed=seed)
                data = data.with_unfamiliar(examples)
            model, _ = job.train(data, calibration)
        return self._adopt(model)

    def calibrate(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        add: bool = False,
    ) -> Self:
        """Set calibration, coverage and novelty again from fresh rows. The network stays.

        Args:
            X: Rows that no part of the network has seen.
            y: Their targets. A row without one is refused.
            sample_weight: As in `fit`; by default, the column of the fit's weights. 1 counts each
                row once.
            groups: As in `fit`. By default, the fit's column or else groups of the fit's size.
            add: Let the earlier held-out rows count too, where these would otherwise replace them.
                The temperature then stays, and a batch with many unfamiliar rows is refused.
        """
        require("sklearn")
        X, given = by_row(X, y=y, sample_weight=sample_weight, groups=groups)
        model = with_rates(self._fitted(), self.coverage, self.false_alarm)
        sample, _ = model.labelled(self._rows(X), **given, whole=True)
        keeps_rate = self.false_alarm is not None
        return self._adopt(recalibrated(model, sample, keeps_rate=keeps_rate, add=add))

    def evaluate(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        by: Any = None,
        *,
        groups: Any = None,
        time: Any = None,
        ood: Any = None,
        positive_label: object = None,
        **options: Any,
    ) -> pd.DataFrame:
        """The scores of `dubito evaluate`, on rows that the model did not train on.

        Args:
            X: The rows.
            y: Their targets.
            sample_weight: As in `calibrate`.
            by: As in `report`.
            groups: As in `calibrate`.
            time: As in `report`.
            ood: Foreign rows, which should be called unfamiliar. They add the scores `ood_*`.
            positive_label: The label that F1 and AUROC are about.
            **options: How to decide, as for `acceptance`.

        Returns:
            The row `all`, and one for each subgroup and period, such as `region=north`. Its columns
                are `rows`, `effective_rows` and the scores. One that is undefined there is NaN.
        """
        require("sklearn")
        X, given = by_row(X, y=y, sample_weight=sample_weight, groups=groups, by=by, time=time)
        given |= {"ood": None if ood is None else self._rows(ood), "positive_label": positive_label}
        return self._evidence(X, options, **given).score_table

    def log_likelihood(self, X: Any, y: Any = None) -> Floats:
        """[row] natural log of the probability of `y`, or of its density in its own units."""
        X, y = unstreamed(X, y, keeps_order=True)
        return self._fitted().log_likelihood(self._rows(X), paired(X, y=y)["y"])

    def assess(
        self,
        X: Any,
        *,
        coverage: float | None = None,
        false_alarm: float | None = None,
        per_class: bool = False,
        max_error: float | None = None,
        max_width: float | None = None,
        costs: Costs | None = None,
        refer_cost: float | None = None,
        reasons: bool = False,
    ) -> pd.DataFrame:
        """Each row's prediction, uncertainty, novelty and decision, under the index of `X`.

        Args:
            X: The rows.
            coverage: Of the sets or intervals; None is the model's own.
            false_alarm: Share of ordinary rows that may be called unfamiliar; likewise.
            per_class: Keep the coverage within each class.
            max_error: Refer rows until at most this share of the accepted labels is wrong.
            max_width: Refer rows whose interval is wider than this.
            costs: The cost of mistaking each true label (1 if it is left out), or a DataFrame of
                true by decided labels. The prediction is then the label of least expected cost.
                If the labels have an order, a cost is for each grade missed, and by default 1.
            refer_cost: Refer exactly the rows whose expected cost is above this.
            reasons: Add the column `reason`, a sentence for each row that is not accepted.
        """
        return self._fitted().assess(
            self._rows(X),
            **self._with_own_rates(coverage, false_alarm),
            per_class=per_class,
            max_error=max_error,
            max_width=max_width,
            costs=costs,
            refer_cost=refer_cost,
            reasons=reasons,
        )

    def explain(self, X: Any, label: object = None) -> pd.DataFrame:
        """`base`, and each column's signed part in each row's answer: its Shapley value.

        A row sums to the predicted mean, or to the probability of `label`, which by default is
        that row's own likeliest. `base` is the answer for a typical training row. A text also
        gets a column `NAME_words`, with the words that weigh most.
        """
        return explain(self._fitted(), self._rows(X), label)

    def drift(self, X: Any, *, false_alarm: float = FALSE_ALARM) -> pd.DataFrame:
        """Compare a batch with training: `psi`, `p_value` and `drifted` for each column.

        The last two rows are for `prediction` and `novelty`. `false_alarm` is the chance that an
        ordinary batch is said to have drifted anywhere.
        """
        require("scipy")
        from dubito.review.drift import drift

        inputs, _ = self._fitted().schema.read(self._rows(X))
        return drift(self._model, [inputs], false_alarm)

    def acceptance(self, **options: Any) -> str:
        """A sentence on the share of held-out rows that `assess` accepts with these options.

        Args:
            **options: How to decide, as in `assess`: `coverage`, `false_alarm`, `per_class`,
                `max_error`, `max_width`, `costs` and `refer_cost`.
        """
        return self._fitted().acceptance(**self._with_own_rates(**options))

    def report(
        self,
        path: FilePath | None,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        positive_label: object = None,
        by: Any = None,
        time: Any = None,
        contact_sheet: bool = False,
        **options: Any,
    ) -> "Report":
        """Write one HTML page that judges the model on rows that it did not train on.

        A notebook displays the result, whose `html` is the page.

        Args:
            path: Where to write it, or None for nowhere.
            X: The rows.
            y: Their targets.
            sample_weight: As in `calibrate`.
            positive_label: The label that F1 and the curves are about.
            by: For scores by subgroup: a column's name, a list of names, a value for each row,
                or a DataFrame of such values. By default, the fit's `subgroups`.
            time: For scores by period, as in `fit`. By default, the column that the fit was given.
            contact_sheet: Show the most unfamiliar images, and the most confidently wrong. The
                page then holds those images.
            **options: How to decide, as for `acceptance`: `costs`, `refer_cost` and the others.
        """
        require("matplotlib")
        from dubito.review.report import write_report  # Matplotlib is slow to import

        X, given = by_row(X, y=y, sample_weight=sample_weight, by=by, time=time)
        given |= {"positive_label": positive_label, "contact_sheet": contact_sheet}
        return write_report(path, self._evidence(X, options, **given))

    def save(self, path: FilePath) -> None:
        """Write one file that `dubito.load` and the commands read. It holds summaries, not rows."""
        save_model(with_rates(self._fitted(), self.coverage, self.false_alarm), path)

    def export_onnx(
        self, path: FilePath, *, quantiles: Sequence[float] = (), **options: Any
    ) -> None:
        """Write `assess` with these options as one ONNX file, which needs only ONNX Runtime.

        Args:
            path: Where to write it.
            quantiles: For a regressor, each level adds an output such as `q_0.95`.
            **options: How to decide, as for `acceptance`.
        """
        from dubito.export.onnx_file import export_onnx

        export_onnx(self._fitted(), path, self._policy(quantiles=quantiles, **options))

    def export_c(self, path: FilePath, *, quantiles: Sequence[float] = (), **options: Any) -> None:
        """Write `assess` with these options as one C99 file and its header, which need only libm.

        Args:
            path: Where to write it, such as `model.c`. The header is then `model.h`, and its names
                start with `model_`.
            quantiles: For a regressor, each level adds a field such as `q_0_95`.
            **options: How to decide, as for `acceptance`.
        """
        from dubito.export.compiling import export_c

        export_c(self._fitted(), path, self._policy(quantiles=quantiles, **options))

    def compiled(
        self, *, quantiles: Sequence[float] = (), **options: Any
    ) -> Callable[[Any], dict[str, Any]]:
        """`assess` for one row, built by this machine's C compiler: a dict in, and a dict out.

        The function is safe among threads. For a model of images it takes one image.

        Args:
            quantiles: For a regressor, each level adds a key such as `q_0.95`.
            **options: How to decide, as for `acceptance`.
        """
        from dubito.export.compiling import compiled

        return compiled(self._fitted(), self._policy(quantiles=quantiles, **options))

    def to_torch(self) -> "FittedModule | WrappedModule":
        """A copy of the fitted network as a module: log-probabilities [row, class], or means [row].

        A model file holds no PyTorch code, so call this before `save` and not after `load`.
        """
        model = self._fitted()
        if is_onnx(self.network):
            raise InputError("The network came as ONNX, so there is no module. Use export_onnx.")
        if model.module is None:
            raise InputError(
                "A model file holds its network as ONNX, so to_torch works only on the estimator "
                "that was fitted. Keep the module from then, with torch.save or torch.export."
            )
        from dubito.methods.wrap.module import WrappedModule  # these need torch
        from dubito.nn.freezing import FittedModule

        if model.record.method == "wrap":
            return WrappedModule(model, pickle.loads(model.module), self.network)
        return FittedModule(model, model.module)

    @property
    def false_alarm_(self) -> float:
        """The rate in use: `false_alarm` or, where that is None, the one that the fit chose."""
        return self._fitted().policy(false_alarm=self.false_alarm).false_alarm

    def __getstate__(self) -> dict[str, Any]:
        """A Dask client cannot be copied, so its address stands for it."""
        is_client = hasattr(self.scheduler, "get_executor")
        return vars(self) | ({"scheduler": self.scheduler.scheduler.address} if is_client else {})

    def __sklearn_clone__(self) -> Self:
        """A clone shares the Dask client, which a shallow copy replaces by its address."""
        clone: Self = BaseEstimator.__sklearn_clone__(copy.copy(self))
        clone.scheduler = self.scheduler
        return clone

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags

    def _adopt(self, model: Model) -> Self:
        self._model = model
        self.architecture_ = model.architecture
        backbones = model.schema.backbone.trials if model.schema.backbone else ()
        self.search_results_ = search_results(model.record, backbones)
        self.held_out_scores_ = dict(model.held_out_scores)
        for name in ("n_features_in_", "feature_names_in_", "image_shape_", "depth_posterior_"):
            self.__dict__.pop(name, None)
        if model.record.depth_posterior:
            self.depth_posterior_ = np.array(model.record.depth_posterior)
        if isinstance(model.schema, TableSchema):
            self.n_features_in_ = len(model.schema.names)
            if not model.schema.integer_labels:
                self.feature_names_in_ = np.array(model.schema.names, dtype=object)
        elif shape := model.schema.image_shape:
            self.image_shape_ = tuple(shape)
        if isinstance(model.target, Labels):
            self.classes_ = model.target.classes
        return self

    def _fitted(self) -> Model:
        """The model as it was fitted or calibrated. Only those two calls change it."""
        if not self.__sklearn_is_fitted__():  # much quicker than `check_is_fitted`
            require("sklearn")
            from sklearn.utils.validation import check_is_fitted

            check_is_fitted(self)
        return self._model

    def _with_own_rates(
        self, coverage: float | None = None, false_alarm: float | None = None, **options: Any
    ) -> dict[str, Any]:
        """Options for `Model.policy`. The parameters may have been set since the fit."""
        return options | {
            "coverage": self.coverage if coverage is None else coverage,
            "false_alarm": self.false_alarm if false_alarm is None else false_alarm,
        }

    def _policy(self, **options: Any) -> Policy:
        return self._fitted().policy(**self._with_own_rates(**options))

    def _evidence(self, X: Any, options: dict[str, Any], **given: Any) -> Evidence:
        policy = self._policy(**options)
        return Evidence.of_new_rows(self._model, self._rows(X), policy=policy, **given)

    def _rows(self, X: Any) -> Any:
        if type(X) is dict:  # its columns have names, and a lone row needs no pandas
            return X
        return self._for_schema(X, self._fitted().schema, "X", keeps_order=True)

    def _for_schema(self, X: Any, schema: Schema, name: str, **streaming: Any) -> Any:
        """`X` as `schema` reads it. A `Dataset` or `DataLoader` is read now."""
        X, _ = unstreamed(X, inputs=len(getattr(schema, "parts", ())), **streaming)
        if not isinstance(schema, TableSchema):
            return X
        return as_rows_of(schema, X, name, type(self).__name__)

    def _scored_rows(self, X: Any, y: Any, sample_weight: Any) -> tuple[Floats, pd.Series, Floats]:
        """The probabilities or means, the targets and the weights of the rows with a target."""
        require("sklearn")
        from sklearn.utils.validation import check_consistent_length

        X, given = by_row(X, y=y, sample_weight=sample_weight)
        answers, targets = self._fitted().expectations(self._rows(X)), as_series(given["y"])
        check_consistent_length(answers, targets)
        kept = ~missing_targets(targets, self._model.target.missing)
        return answers[kept], targets[kept], read_weights(X, sample_weight, len(kept))[kept]


@final
class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A searched neural network that predicts a label, and says how far to trust it.

    `X` is a table, images or a tensor. A PyTorch `Dataset` or `DataLoader` may stand for `X`, or
    for `X, y`, and is read once.

    A table is a pandas, Polars or Arrow one, a 2-D array or a list of rows. It may be sparse, up
    to 50 million cells. After the fit, one row may be a dict or a Series. If `y` is an ordered
    categorical, the labels are grades: no set has a hole, and a mistake costs its distance.

    `fit` checks the parameters. `coverage` and `false_alarm` also act on a fitted model.

    Args:
        method: `auto`, `nas`, `dun`, `ensemble`, `dropout`, `bayes`, `laplace`, `mimo` or
            `plain`; or, for a trained `network`, `wrap`.
        effort: `quick`, `standard`, `thorough` or `paper`; counted in steps, so repeatable.
        time_limit: Seconds from the start of `fit`. It shortens the plan, so the model then
            depends on the machine's speed.
        max_latency_ms: The most that `assess` may take for one row, as timed on this machine.
            A budget that no network meets, even at the machine's best pace, is refused early.
        coverage: Of prediction sets and intervals.
        false_alarm: Share of ordinary rows that may be called unfamiliar. By default it is
            0.01 on a table, where the rows allow it, and else up to 0.05: see `false_alarm_`.
        column_types: Overrules how columns are read, as in `{"zip": "category"}`. The kinds
            are `number`, `category`, `date`, `text`, `exposure`, `id` and `ignore`.
        monotone: Columns with which the mean may only fall or only rise, as in
            `{"age": -1, "value": +1}`. With two labels it is the probability of `classes_[1]` or,
            if they have an order, of the higher.
        missing: Your own markers for a gap, in any column or the target: `("***", -200)`.
        always_familiar: Columns whose new values are expected, such as a model year. They never
            make a row unfamiliar, nor a batch drifted. A number is held to its training range.
        bounds: What a regressor's answers stay within: `(low, high)` with None for no bound,
            or `auto` to find them in the training targets.
        image_size: The side, or the height and width, to which images are resized.
        augment: How images are varied in training: `auto`, `none` or a list of names.
        backbone: A pretrained network under the head: a Hugging Face name, perhaps with
            `@revision`; a folder of such a model; a `torch.nn.Module` from images to features;
            or `auto`. Its precision and image size are searched, within `max_latency_ms`.
            On a table, it is a sentence encoder for the text.
        network: Your own `torch.nn.Module`, trained or not, in place of our templates. A copy
            of it is adapted, starting from its weights. It gives a logit for each class, or a
            number and perhaps its variance. Tensors and arrays reach it as they are, alone or
            in a dict or a tuple, and images as [row, channel, h, w] from 0 to 1. If it came
            trained, it gets a table's numbers and the images' size unchanged; a new one gets
            encoded columns. For `wrap`, it may be the path of an ONNX file.
        classes: The labels in the order of the `network`'s logits. By default they are its
            own, such as `id2label`, or else in sorted order.
        tokenizer: A Hugging Face tokenizer for the `network`, so that `X` can be sentences.
        processor: A Hugging Face image processor, so that `X` can be images of any size.
        teachers: scikit-learn estimators that join the teacher of `auto` on a table. They are
            cloned and fitted on its folds, and the network learns from the blend.
        config: The methods' own settings.
        device: Where to train: `auto`, `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU only for
            images. Prediction uses the CPU.
        n_jobs: Cores for training; by default all, within `OMP_NUM_THREADS`. On a table `auto`
            takes a process for each, and the other methods threads, but by default only one
            under 30,000 cells. On a busy machine, 1 can be many times faster.
        scheduler: A Dask address or client, on whose workers the search's candidates train,
            with the same result. It needs the extra `cluster`. A fit with no independent
            parts, such as one of `plain`, warns that it ran locally.
        checkpoint_dir: A folder from which a broken fit carries on. It serves one fit, so
            leave it out of a cross-validation.
        random_state: A whole number, or a NumPy generator to draw one from. One seed gives one
            model. Global random state is neither used nor changed.
        verbose: `"auto"` shows progress on a terminal or in a notebook, and not in a log,
            where `True` gives plain lines. It goes to standard error or, in a notebook,
            into one progress bar.

    Attributes:
        architecture_ (Architecture): The shape of the network.
        false_alarm_ (float): The share of ordinary rows that may be called unfamiliar.
        held_out_scores_ (dict): The scores on the rows that calibrated it.
        classes_ (array): The labels, sorted.
        n_features_in_ (int): Of a table.
        feature_names_in_ (array): Of a table that was not an array.
        image_shape_ (tuple): Of images: height, width and channels.
        depth_posterior_ (array): The probability of each depth from 0, before any pruning.
            Only a network that has had several exits has it.
        search_results_ (DataFrame): A row for each candidate of a search. Its columns are

            - `role`: `student`; `network`, which trained on the rows themselves; a part of the
              `teacher`; or a `backbone` at one size and precision.
            - `architecture`, and `chosen` for the one that is served and its backbone.
            - `nll`: on validation rows, in the network's units. A student's is its teacher's
              plus `divergence`, which is the mean of ln(1 + KL(teacher ‖ student)).
            - `objective` and its `standard_error`, of `nas`. It is the sum of `nll`,
              `ordinary_term`, `outlier_term` and `cost_term`, and the least is chosen.
              `alpha` and `gamma` are the weights of the two variances in it. At the effort
              `paper` the controller's path is chosen, and the others are only for comparison.
            - `multiply_adds` for one row and, under `max_latency_ms`, the expected `latency_ms`.
            - `share`, in the teacher's blend; `auroc`, of a backbone against classes left out.

    Examples:
        >>> import dubito
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True, as_frame=True)
        >>> model = dubito.Classifier(method="plain", effort="quick", random_state=0).fit(X, y)
        >>> model.predict(X.iloc[[0, 100]]).tolist()
        [0, 2]
        >>> in_millimetres = 10 * X.head(2)
        >>> model.assess(in_millimetres)["decision"].tolist()
        ['unfamiliar', 'unfamiliar']
    """

    _target_type = Labels

    def predict(self, X: Any, *, costs: Costs | None = None) -> Array:
        """[row] the likeliest label or, with grades or `costs` as in `assess`, the cheapest."""
        return self._fitted().predict(self._rows(X), costs)

    def predict_proba(self, X: Any) -> Floats:
        """[row, class] calibrated probabilities, in the order of `classes_`."""
        return self._fitted().probabilities(self._rows(X))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Accuracy on the rows that have a target. `y` is read as `fit` reads it."""
        probabilities, y, weights = self._scored_rows(X, y, sample_weight)
        decided = choose(probabilities, self._model.policy()).labels
        is_right = Labels(self.classes_).find(y) == decided
        return float(np.average(is_right, weights=weights))


@final
class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A searched neural network that predicts a number, and says how far to trust it.

    It has the parameters of `Classifier`, and its attributes but for `classes_`.

    Examples:
        >>> import dubito
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> X = rng.uniform(0, 10, (500, 1))
        >>> y = 2 * X[:, 0] + rng.normal(0, 1, 500)
        >>> model = dubito.Regressor(method="plain", effort="quick", random_state=0).fit(X, y)
        >>> model.predict([[5.0]]).round()
        array([10.])
        >>> near, far = np.diff(model.predict_interval([[5.0], [50.0]]))[:, 0]
        >>> bool(far > 3 * near)
        True
    """

    _target_type = Quantity

    @overload
    def predict(self, X: Any, return_std: Literal[False] = False) -> Floats: ...
    @overload
    def predict(self, X: Any, return_std: Literal[True]) -> tuple[Floats, Floats]: ...
    def predict(self, X: Any, return_std: bool = False) -> Floats | tuple[Floats, Floats]:
        """[row] the mean and, if asked, the standard deviation."""
        model, rows = self._fitted(), self._rows(X)
        return model.mean_and_std(rows) if return_std else model.predict(rows)

    def predict_interval(self, X: Any, coverage: float | None = None) -> Floats:
        """[row, 2] the lower and upper ends of a conformal interval."""
        return self._fitted().interval(self._rows(X), self._with_own_rates(coverage)["coverage"])

    def predict_quantiles(self, X: Any, quantiles: Sequence[float]) -> Floats:
        """[row, level] calibrated quantiles. Those at 0.05 and 0.95 cover at least 0.9."""
        return self._fitted().quantiles(self._rows(X), quantiles)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R² on the rows that have a target. `y` is read as `fit` reads it."""
        means, y, weights = self._scored_rows(X, y, sample_weight)
        from sklearn.metrics import r2_score

        return float(r2_score(self._model.target.encode(y), means, sample_weight=weights))


def wrap(
    network: Any,
    X: Any,
    y: Any = None,
    *,
    task: Literal["auto", "classification", "regression"] = "auto",
    **keywords: Any,
) -> Classifier | Regressor:
    """A fitted estimator around a trained network, whose weights stay as they are.

    It gains calibration, a last-layer Laplace posterior, sets or intervals, and novelty from its
    own inner features. These hold only if the module has never seen the rows given here.

    Args:
        network: A `torch.nn.Module`, or the path of an ONNX file, which needs no PyTorch. It gives
            a logit for each class, or a number and perhaps its variance.
        X: A tensor or an array in the network's own layout and scale, a dict or a tuple of those,
            a table of numbers, or a `Dataset` or `DataLoader`.
        y: The targets: class numbers, labels, or numbers.
        task: By default, floats of more than two values are for regression.
        **keywords: Parameters of `Classifier`, such as `classes`, `tokenizer` and `coverage`, and
            arguments of its `fit`, such as `unfamiliar`, `sample_weight` and `groups`.

    Examples:
        >>> import dubito, torch
        >>> network = torch.nn.Linear(2, 2)  # in practice, one that you have trained
        >>> _ = torch.nn.init.eye_(network.weight), torch.nn.init.zeros_(network.bias)
        >>> X = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
        >>> model = dubito.wrap(network, X, (X + 0.5 * X.roll(1, 0)).argmax(1), random_state=0)
        >>> model.assess(torch.tensor([[1.5, -0.5], [40.0, 0.0]]))["decision"].tolist()
        ['accept', 'unfamiliar']
    """
    if "method" in keywords:
        raise InputError(
            "wrap trains nothing, so it takes no method. To train a copy of your module, give it "
            "as network to Classifier or Regressor."
        )
    parameters, arguments = split_keywords(keywords)
    seed = checked_seed(copy.deepcopy(parameters.get("random_state")))  # as the fit will draw it
    given = {name: arguments.get(name) for name in ("sample_weight", "groups", "time")}
    X, given = by_row(X, seed, y=y, **given)
    check_one_target(given["y"])
    if task == "auto":
        targets = as_series(given["y"])
        is_quantity = targets.dtype.kind == "f" and targets.nunique() > 2
        task = "regression" if is_quantity else "classification"
    estimator = estimator_for(task)(method="wrap", network=network, **parameters)
    return estimator.fit(X, **arguments | given)


def estimator_for(task: str) -> type[Classifier] | type[Regressor]:
    """The class for a task, once `auto` has been resolved."""
    if task not in ("classification", "regression"):
        raise InputError(f"task must be auto, classification or regression, but is {task!r}.")
    return Classifier if task == "classification" else Regressor


def split_keywords(keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that are parameters of an estimator, and those that are arguments of its `fit`."""
    of_fit = signature(_Estimator.fit).parameters
    parameters = {name: value for name, value in keywords.items() if name not in of_fit}
    return parameters, {name: value for name, value in keywords.items() if name in of_fit}


def load(path: FilePath) -> Classifier | Regressor:
    """The estimator that `save` or `dubito fit` wrote. Loading runs no code from the file.

    It has the parameters of the fit, but for `checkpoint_dir`, `device` and `scheduler`, since
    model files get shared. Estimators can be pickled too, but only a model file is safe to take
    from a stranger.
    """
    model = load_model(path)
    return estimator_for(model.target.task)(**Parameters.stored_in(model))._adopt(model)

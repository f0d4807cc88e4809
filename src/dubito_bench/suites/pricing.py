"""Exposure, monotone effects, and intervals on targets whose values repeat."""

import warnings
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
from scipy import special
from sklearn.linear_model import PoissonRegressor
from sklearn.model_selection import KFold, train_test_split

from dubito import Classifier, Regressor, metrics
from dubito.arrays import Floats
from dubito.export.c_file import CModel
from dubito.export.compiling import built
from dubito_bench.datasets import Split, load_arena, row_hashes
from dubito_bench.peers import catboost
from dubito_bench.report import NOT_RUN, cell, means_table, paragraphs, table
from dubito_bench.results import Results
from dubito_bench.suite import SEEDS, Figures, Run, Schedule, Suite, Workspace
from dubito_bench.suites.arena import log_ratio

_COVERAGE, _TAILS, _FOLDS, _BLOCKS = 0.9, (0.05, 0.95), 5, 20
_OF_CLAIMS = {"agecat": -1, "veh_value": 1}
_OF_ARENA = {
    "rotterdam": {"nodes": 1, "grade": 1},
    "toyota": {"Age_08_04": -1, "KM": -1, "Mfg_Year": 1},
    "roxbury": {"LOT SQFT": 1, "GROSS AREA": 1, "LIVING AREA": 1},
}
_RATING = ["veh_value", "veh_body", "veh_age", "gender", "area", "agecat"]
_TATE = {"artist": "category", "title": "category", "medium": "category"}
_SWEEPS, _STEPS = 12_500, 20  # for each of four models, which makes a million pairs
_ROUTES = ("python", "onnx", "c")
_C_LOOP = """
void loop(const double *cells, int width, double *results, int length, int rows) {
    for (long i = 0; i < rows; i++) graph(cells + i * width, results + i * length);
}
"""

_ABOUT = """
Each figure is a mean over three splits that test on 30% of the rows. A ratio is ours over the
other's, so below 1 is in our favour, and its ± is a paired standard error over blocks of test rows.
The splits of the claim counts share out the policies that have a claim, or chance alone would move
actual over expected by 3%. Each peer is the mean of five folds' models, tuned on the rows left out.
"""


def _load(workspace: Workspace, name: str, seed: int) -> Split:
    """`counts` or `sizes` of the motor claims, or `tate`."""
    file = "tate" if name == "tate" else "car-claims"
    rows = pd.read_csv(workspace.data / "tables" / f"{file}.csv.gz")
    if name == "counts":
        X, y = rows[[*_RATING, "exposure"]], rows["numclaims"]
    elif name == "sizes":
        X, y = rows.loc[rows["clm"] > 0, _RATING], rows.loc[rows["clm"] > 0, "claimcst0"]
    else:
        X, y = rows[[*_TATE]].fillna("unknown"), rows["year"]
    strata = y > 0 if name == "counts" else None
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.3, random_state=seed, stratify=strata)
    return Split(X, y, X_test, y_test)


def _fitted(kind: Any, split: Split, seed: int, exposure: str | None = None, **given: Any) -> Any:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # as of a constant column
        model = kind(**given, random_state=seed, n_jobs=1, verbose=False)
        return model.fit(split.X_train, split.y_train, exposure=exposure)


def _folds(split: Split, seed: int) -> Iterator[Split]:
    X, y = split.X_train, split.y_train
    for own, held in KFold(_FOLDS, shuffle=True, random_state=seed).split(X):
        yield Split(X.iloc[own], y.iloc[own], X.iloc[held], y.iloc[held])


def _blocks(losses: Any) -> Figures:
    return {"block_losses": [part.mean() for part in np.array_split(np.asarray(losses), _BLOCKS)]}


def _pool(X: pd.DataFrame, y: pd.Series | None = None, **options: Any) -> Any:
    from catboost import Pool

    return Pool(X, y, cat_features=[*X.select_dtypes(exclude="number")], **options)


def _poisson_glm(fold: Split, X: pd.DataFrame, seed: int) -> Floats:
    """[row] rates. The two coded numbers are factors, and the value enters by its logarithm."""

    def design(rows: pd.DataFrame) -> pd.DataFrame:
        factors = pd.get_dummies(rows[_RATING[1:]].astype(str), dtype=float)
        return factors.assign(value=np.log1p(rows["veh_value"]))

    def as_rates(rows: pd.DataFrame, y: pd.Series) -> tuple[Any, ...]:
        return design(rows).reindex(columns=names, fill_value=0), y / rows.exposure, rows.exposure

    names = design(fold.X_train).columns
    own, held = as_rates(fold.X_train, fold.y_train), as_rates(fold.X_test, fold.y_test)
    glms = (PoissonRegressor(alpha=a, solver="newton-cholesky") for a in np.logspace(-5, -2, 4))
    best = max((glm.fit(*own) for glm in glms), key=lambda glm: glm.score(*held))
    return np.asarray(best.predict(design(X).reindex(columns=names, fill_value=0)))


def _poisson_trees(fold: Split, X: pd.DataFrame, seed: int) -> Floats:
    """[row] rates. Shallow trees suit claims, which are nearly all noise."""
    rate = fold.y_train.sum() / fold.X_train["exposure"].sum()
    own, held = (
        _pool(rows[_RATING], y, baseline=np.log(rate * rows["exposure"].to_numpy()))
        for rows, y in ((fold.X_train, fold.y_train), (fold.X_test, fold.y_test))
    )
    settings = {"depth": 3, "learning_rate": 0.1, "one_hot_max_size": 16, "model_shrink_rate": 0}
    trees = catboost(
        seed, False, loss_function="Poisson", monotone_constraints=_OF_CLAIMS, **settings
    ).fit(own, eval_set=held, early_stopping_rounds=50)
    return np.asarray(rate * np.exp(trees.predict(X[_RATING], prediction_type="RawFormulaVal")))


def frequency(workspace: Workspace, seed: int, method: str) -> Figures:
    """Claim counts, with an exposure and two monotone columns."""
    split, figures = _load(workspace, "counts", seed), Figures()
    X, y, exposure = split.X_test, split.y_test.to_numpy(), split.X_test["exposure"].to_numpy()
    if method == "dubito":
        model = _fitted(Regressor, split, seed, "exposure", monotone=_OF_CLAIMS)
        mean, (lower, upper) = model.predict(X), model.predict_interval(X, _COVERAGE).T
        fifths = np.array_split(((lower <= y) & (y <= upper))[np.argsort(exposure)], 5)
        figures = {"coverage_shortest": fifths[0].mean(), "coverage_longest": fifths[-1].mean()}
        figures |= violations(model, X, _OF_CLAIMS) if seed == 0 else {}
    else:
        peer = {"glm": _poisson_glm, "catboost": _poisson_trees}[method]
        mean = exposure * np.mean([peer(fold, X, seed) for fold in _folds(split, seed)], axis=0)
    return figures | {
        "deviance": metrics.deviance(y, mean, exposure=exposure),
        "gini": metrics.gini(y, mean, exposure=exposure),
        "actual_over_expected": y.sum() / mean.sum(),
        **_blocks(2 * special.kl_div(y, mean)),
    }


def constraint(workspace: Workspace, seed: int, table: str, method: str) -> Figures:
    """A table of the arena, `free` or `monotone`."""
    split, is_labels = load_arena(workspace.data, table, seed)
    monotone = _OF_ARENA[table] if method == "monotone" else None
    model = _fitted(Classifier if is_labels else Regressor, split, seed, monotone=monotone)
    figures = violations(model, split.X_test, monotone) if monotone and seed == 0 else {}
    if is_labels:
        losses = -model.log_likelihood(split.X_test, split.y_test)
        return figures | {"nll": losses.mean()} | _blocks(losses)
    losses = (model.predict(split.X_test) - split.y_test) ** 2
    return figures | {"rmse": losses.mean() ** 0.5} | _blocks(losses)


def intervals(workspace: Workspace, seed: int, table: str, method: str) -> Figures:
    """Ours, or conformalised quantile regression (Romano, Patterson and Candès, 2019)."""
    split, figures = _load(workspace, table, seed), Figures()
    y = split.y_test.to_numpy()
    if method == "dubito":
        model = _fitted(Regressor, split, seed, column_types=_TATE if table == "tate" else None)
        ends = model.predict_interval(split.X_test, _COVERAGE)
        even = model.predict_quantiles(split.X_test, _TAILS)
        is_new = ~row_hashes(split.X_test).isin(row_hashes(split.X_train)).to_numpy()
        figures["coverage_without_copies"] = metrics.interval_coverage(y[is_new], ends[is_new])
        figures["equal_tails_coverage"] = metrics.interval_coverage(y, even)
        figures["equal_tails_score"] = metrics.interval_score(y, even, _COVERAGE)
    else:
        ends = _conformalised_quantiles(split, seed)
    blocks = zip(*(np.array_split(each, _BLOCKS) for each in (y, ends)), strict=True)
    return figures | {
        "coverage": metrics.interval_coverage(y, ends),
        "width": metrics.interval_width(ends),
        "interval_score": metrics.interval_score(y, ends, _COVERAGE),
        "block_losses": [metrics.interval_score(own, e, _COVERAGE) for own, e in blocks],
    }


def _conformalised_quantiles(split: Split, seed: int) -> Floats:
    loss = f"MultiQuantile:alpha={_TAILS[0]},{_TAILS[1]}"
    scores, ends = [], []
    for fold in _folds(split, seed):
        trees = catboost(seed, False, loss_function=loss, learning_rate=0.1).fit(
            _pool(fold.X_train, fold.y_train),
            eval_set=_pool(fold.X_test, fold.y_test),
            early_stopping_rounds=50,
        )
        lower, upper = trees.predict(fold.X_test).T
        scores += [*np.maximum(lower - fold.y_test, fold.y_test - upper)]
        ends.append(trees.predict(split.X_test))
    margin = np.quantile(scores, _COVERAGE * (1 + 1 / len(scores)), method="higher")
    return np.asarray(np.mean(ends, axis=0) + margin * np.array([-1, 1]))


def sweeps(X: pd.DataFrame, name: str, count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Runs of rows that differ only in `name`, which rises. A tenth of the cells are wild."""
    rows = X.sample(count, replace=True, random_state=rng).reset_index(drop=True)
    for other in rows.columns.drop("exposure", errors="ignore"):
        is_odd = rng.random(count) < 0.1
        if other in X.select_dtypes("number"):
            factors = rng.choice([np.nan, -3, 2, 10, 1e4, -1e9], count)
            rows[other] = rows[other] * np.where(is_odd, factors, 1)
        else:
            rows[other] = rows[other].fillna("").mask(is_odd, "never seen")
    shape, spread = (count, _STEPS - 1), X[name].std()
    # From steps that float32 hardly resolves, to values far beyond the training rows.
    values = rng.choice(X[name].dropna(), (count, 1))
    values = values + spread * rng.normal(size=shape) * 10 ** rng.uniform(-7, 3, shape)
    values = np.pad(np.sort(values), ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
    return rows.loc[rows.index.repeat(_STEPS + 1)].assign(**{name: values.ravel()})


def routes(model: Classifier | Regressor) -> dict[str, Callable[[pd.DataFrame], Floats]]:
    """The mean, or the second label's probability, from Python and from each export."""
    inner, is_labels = model._fitted(), isinstance(model, Classifier)
    output, code = "probabilities" if is_labels else "prediction", CModel.of(inner, inner.policy())
    library = built({"model.c": code.source + _C_LOOP, "model.h": code.header}, ["cc"])
    with TemporaryDirectory() as folder:
        model.export_onnx(path := Path(folder, "model.onnx"))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)

    def in_onnx(X: pd.DataFrame) -> Floats:
        cells = {port.name: X[port.name].to_numpy() for port in session.get_inputs()}
        cells = {name: x if x.dtype == object else x.astype(float) for name, x in cells.items()}
        return np.asarray(session.run([output], cells)[0].reshape(len(X), -1)[:, -1])

    def in_c(X: pd.DataFrame) -> Floats:
        assert inner.schema.table is not None
        cells = np.ascontiguousarray(np.hstack(inner.schema.table.read_values(X)))
        names = [field.name for field in code.answer for _ in range(field.length or 1)]
        results = np.empty((len(X), len(names)))
        library.loop(cells.ctypes, cells.shape[1], results.ctypes, len(names), len(X))
        return results[:, names.index(output) + is_labels]

    return dict(zip(_ROUTES, (lambda X: inner.expectations(X)[:, -1], in_onnx, in_c), strict=True))


def violations(model: Any, X: pd.DataFrame, monotone: dict[str, int]) -> Figures:
    """Of pairs of neighbours in `sweeps`: how many go the wrong way, and the largest such step."""
    rng, answer_by = np.random.default_rng(0), routes(model)
    falls: dict[str, list[Floats]] = {route: [] for route in _ROUTES}
    for name, direction in monotone.items():
        rows = sweeps(X, name, -(-_SWEEPS // len(monotone)), rng)
        for route, answer in answer_by.items():
            parts = [answer(rows[start : start + 2000]) for start in range(0, len(rows), 2000)]
            answers = np.concatenate(parts).reshape(-1, _STEPS + 1)
            falls[route] += [-direction * np.diff(answers) / np.abs(answers[:, 1:])]
    found = {route: np.concatenate(parts) for route, parts in falls.items()}
    return {"pairs": found["c"].size, "largest_fall": np.max([*found.values()]) + 0.0} | {
        f"wrong_in_{route}": np.count_nonzero(~(each <= 0)) for route, each in found.items()
    }


def _runs(schedule: Schedule) -> Iterator[Run]:
    for method, seed in product(("dubito", "glm", "catboost"), range(SEEDS)):
        labels, minutes = {"table": "counts", "method": method}, 1.0 if method == "dubito" else 0.2
        yield Run(frequency, labels, seed, {"method": method}, ("car-claims",), minutes)
    for name, method, seed in product(_OF_ARENA, ("monotone", "free"), range(SEEDS)):
        labels = {"table": name, "method": method}
        yield Run(constraint, labels, seed, labels, ("arena",), 0.6)
    for name, method, seed in product(("sizes", "tate"), ("dubito", "catboost"), range(SEEDS)):
        labels, source = {"table": name, "method": method}, name.replace("sizes", "car-claims")
        yield Run(intervals, labels, seed, labels, (source,), 0.4)


def _ratio(results: Results, name: str, *methods: str) -> str:
    if (found := log_ratio(*results.where(table=name).by("method", methods).values())) is None:
        return NOT_RUN
    return f"{np.exp(found[0]):.4f} ± {np.exp(found[0]) * found[1]:.4f}"


def _summary(results: Results) -> str:
    comparisons = [
        ("Poisson deviance of claim counts, over a GLM's", "counts", "dubito", "glm"),
        ("The same, over monotone CatBoost's", "counts", "dubito", "catboost"),
        *((f"Loss on {n}, monotone over free", n, "monotone", "free") for n in _OF_ARENA),
        ("Interval score of claim sizes, over CatBoost's", "sizes", "dubito", "catboost"),
        ("Interval score of tate, over CatBoost's", "tate", "dubito", "catboost"),
    ]
    return table(["", "ratio"], [(title, _ratio(results, *sides)) for title, *sides in comparisons])


def _report(results: Results) -> str:
    counts = results.where(table="counts").by("method", ("dubito", "glm", "catboost"))
    of_counts = ("actual_over_expected", "coverage_shortest", "coverage_longest")
    awkward = product(("sizes", "tate"), ("dubito", "catboost"))
    by_table = {f"{name}, {how}": results.where(table=name, method=how) for name, how in awkward}
    of_intervals = ["coverage", "coverage_without_copies", "width", "interval_score"]
    of_intervals += ["equal_tails_coverage", "equal_tails_score"]
    totals = ("pairs", *(f"wrong_in_{route}" for route in _ROUTES))
    swept = [
        [name, *(cell(own, total, 0) for total in totals), f"{own.mean('largest_fall'):.1g}"]
        for name, own in results.by("table", ("counts", *_OF_ARENA)).items()
        if own.has("pairs")
    ]
    return paragraphs(
        _ABOUT,
        _summary(results),
        "### Claim counts",
        means_table(counts, ("deviance", "gini", *of_counts), 4).replace(NOT_RUN, ""),
        "The two coverages are of the shortest and of the longest fifth of the policies.",
        "### Pairs of rows that go against a stated direction",
        table(["", "pairs", "in Python", "in ONNX", "in C", "largest, as a share"], swept),
        f"### Intervals at {_COVERAGE}",
        means_table(by_table, of_intervals).replace(NOT_RUN, ""),
        "A copy is a test row with the inputs of a training row. The equal tails are our "
        "quantiles at 0.05 and 0.95.",
    )


SUITE = Suite(title="Pricing", runs=_runs, report=_report, summary=_summary)

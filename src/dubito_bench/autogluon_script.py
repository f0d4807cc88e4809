"""AutoGluon as a peer. It pins other libraries, so this runs as a script in its own environment.

    python -I autogluon_script.py fit FOLDER PROBLEM_TYPE SECONDS
    python -I autogluon_script.py serve FOLDER

The folder has `train.csv`, whose last column is the target, and `test.csv`.
"""

import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
from autogluon.tabular import TabularPredictor

_FOLDS = 5


def fit(folder: Path, problem_type: str, seconds: str) -> None:
    """Its default models, bagged on one core. Writes their answers to `answers.npz`."""
    for library in ("torch", "lightgbm", "catboost", "xgboost"):
        import_module(library)  # before the clock starts, as for our own fit
    train, test = pd.read_csv(folder / "train.csv"), pd.read_csv(folder / "test.csv")
    is_labels, began = problem_type != "regression", time.process_time()
    predictor = TabularPredictor(
        train.columns[-1],
        problem_type,
        eval_metric="log_loss" if is_labels else "root_mean_squared_error",
        path=str(folder / "predictor"),
        verbosity=0,
        learner_kwargs={"label_count_threshold": 1},  # else a rare class is never predicted
    ).fit(
        train,
        time_limit=float(seconds),
        num_cpus=1,
        num_bag_folds=_FOLDS,
        ag_args_ensemble={"fold_fitting_strategy": "sequential_local"},  # without Ray
    )
    took = time.process_time() - began
    if is_labels:
        left_out, new = predictor.predict_proba_oof(), predictor.predict_proba(test)
    else:
        left_out, new = predictor.predict_oof(), predictor.predict(test)
    np.savez(folder / "answers.npz", left_out=left_out.loc[train.index], test=new, seconds=took)


def serve(folder: Path) -> None:
    """Answers one test row for each line of its input, and then writes a line."""
    predictor = TabularPredictor.load(str(folder / "predictor"), verbosity=0)
    predictor.persist()  # else each call reads the models from the disk
    predict = predictor.predict_proba if predictor.can_predict_proba else predictor.predict
    row = pd.read_csv(folder / "test.csv").head(1)
    for _ in sys.stdin:
        predict(row)
        print(flush=True)


if __name__ == "__main__":
    command, folder, *others = sys.argv[1:]
    if command == "fit":
        fit(Path(folder), *others)
    else:
        serve(Path(folder))

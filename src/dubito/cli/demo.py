"""`dubito demo`: the main job on the breast-cancer table that scikit-learn ships."""

from pathlib import Path
from typing import Annotated

import pandas as pd
import typer
from typer import Option

from dubito.atomic import write_atomically
from dubito.cli import options as shared
from dubito.cli.fit import fit
from dubito.cli.messages import answer, score_table, tell
from dubito.display import aligned
from dubito.errors import InputError
from dubito.io.tables import read_table
from dubito.report.evidence import Evidence
from dubito.runtime.file import load_model

_TARGET, _POSITIVE = "diagnosis", "malignant"
_SPOILED = "mean area"
_EXAMPLES = 2  # of each decision


def demo(
    context: typer.Context,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for its files.")] = Path(
        "dubito-demo"
    ),
    effort: shared.Effort = "quick",
    time_limit: shared.TimeLimit = None,
) -> None:
    """Fit a small real table, show answers and write a report."""
    from dubito.report.page import write_report  # Matplotlib is slow to import

    train, test = _write_tables(out)
    model_file, report = out / "tumours.dubito", out / "report.html"
    tell(
        f"$ dubito fit {train} --target {_TARGET} -o {model_file} --effort {effort} --seed 0 "
        f"--positive-label {_POSITIVE}\n"
    )
    fit(
        context,
        str(train),
        model_file,
        target=_TARGET,
        effort=effort,
        time_limit=time_limit,
        seed=0,
        positive_label=_POSITIVE,
    )

    model, rows = load_model(model_file), read_table(test)
    evidence = Evidence.of_new_rows(model, rows, rows[_TARGET])
    write_report(report, evidence)
    answers = model.assess(rows)
    some = answers.groupby("decision").head(_EXAMPLES).sort_values("decision")
    first = rows.loc[some.index[:1]]
    spoiled = first.assign(**{_SPOILED: first[_SPOILED].astype(float) * 1000})
    wrong_unit = model.assess(spoiled, reasons=True)
    answer(
        f"\nScores on {len(rows)} rows that the fit never saw:\n"
        f"{score_table(evidence.scores)}\n\n"
        f"Some of the answers:\n{_examples(rows, some)}\n\n"
        f"The first of them again, with {_SPOILED!r} in a unit 1,000 times too small:\n"
        f"{_examples(rows, wrong_unit)}\n"
        f"  because {wrong_unit['reason'].iloc[0]}\n\n"
        f"The report is in {report}. For all the answers, run:\n"
        f"  dubito predict {model_file} {test}"
    )


def _write_tables(folder: Path) -> tuple[Path, Path]:
    """Wolberg, Street and Mangasarian's measurements of 569 breast masses, split in two files."""
    from sklearn.datasets import load_breast_cancer
    from sklearn.model_selection import train_test_split

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}. Use --out DIR.") from error
    source = load_breast_cancer(as_frame=True)
    table = source.data.assign(**{_TARGET: source.target_names[source.target]})
    table.insert(0, "row_id", table.index + 1)
    paths = folder / "train.csv", folder / "test.csv"
    parts = train_test_split(table, test_size=0.3, stratify=source.target, random_state=0)
    for path, part in zip(paths, parts, strict=True):
        write_atomically(path, part.to_csv(index=False).encode())
    return paths


def _examples(rows: pd.DataFrame, answers: pd.DataFrame) -> str:
    shown = pd.DataFrame(
        {
            "row_id": rows["row_id"],
            "truth": rows[_TARGET],
            "prediction": answers["prediction"],
            "confidence": answers["confidence"].map("{:.3f}".format),
            "novelty": answers["novelty"].map("{:.2f}".format),
            "decision": answers["decision"],
            "novelty_columns": answers["novelty_columns"].map(", ".join),
        },
        index=answers.index,
    )
    return aligned([list(shown), *shown.astype(str).to_numpy().tolist()])

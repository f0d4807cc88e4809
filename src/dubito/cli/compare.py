"""`dubito compare`"""

from typing import Annotated

from typer import Option

from dubito.cli import options as shared
from dubito.cli.messages import answer, answer_in_json, tell
from dubito.cli.roles import Roles
from dubito.config import METHODS, FitOptions
from dubito.display import aligned, format_score
from dubito.io.datasets import read_dataset
from dubito.io.tables import ReadOptions


@shared.grouping(reading=shared.reading, roles=shared.roles)
def compare(
    data: shared.Data,
    methods: Annotated[
        str | None, Option(metavar="NAMES", help=f"Some of {','.join(METHODS)}. By default, all.")
    ] = None,
    effort: shared.Effort = FitOptions.effort,
    time_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="For each method's fit.")
    ] = None,
    n_jobs: shared.Jobs = None,
    seed: shared.Seed = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
    *,
    roles: Roles,
    reading: ReadOptions,
) -> None:
    """Fit several methods, and score them on the same held-out rows."""
    from dubito import comparison  # scikit-learn is slow to import, and `--help` needs none

    task, given, note = roles.assigned(read_dataset(data, reading))
    table = comparison.compare(
        methods=None if methods is None else methods.replace(",", " ").split(),
        task=task,
        **given,
        effort=effort,
        time_limit=time_limit,
        n_jobs=n_jobs,
        random_state=seed,
        verbose=False if quiet else "auto",
    )
    if not quiet:
        tell(note)
    if as_json:
        answer_in_json({str(method): scores for method, scores in table.to_dict("index").items()})
    else:
        lines = [(method, *map(format_score, scores)) for method, *scores in table.itertuples()]
        answer(aligned([("method", *table.columns), *lines]))

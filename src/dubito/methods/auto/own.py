"""`auto` on the user's own network: both papers, at about the cost that the network has now."""

from dataclasses import replace

from dubito.architecture import OwnArchitecture
from dubito.config import PruningRule
from dubito.fit.candidates import (
    DRAWS,
    Trained,
    chain_candidates,
    final_time_share,
    train,
    train_final,
)
from dubito.fit.cost import multiply_adds
from dubito.fit.own import OwnProblem
from dubito.fit.run import Run
from dubito.methods import dun, nas
from dubito.methods.baselines import kl_weight
from dubito.methods.nas.bilevel import SearchSettings
from dubito.nn.objectives import Teaching

_MOST_COST = 1.1  # of a searched path, in multiples of the network's own
_TUNING_TIME_SHARE = 0.2


def fit(problem: OwnProblem, run: Run) -> Trained:
    get, own = problem.settings.get, problem.chain_template()
    draws, exits = get("draws", DRAWS), problem.depth_template().exits
    rule: PruningRule = get("prune", problem.pruning)
    tails = problem.settings.bayesian_layers(range(1, len(own.hidden) + 2))
    template = replace(own, bayesian_layers=tails[0])
    shape, outputs = problem.embedded_shape(own), problem.likelihood.n_outputs
    bound = _MOST_COST * multiply_adds(template, shape, outputs, draws)
    space = replace(
        problem.search_space(template, tails),
        affordable=lambda path: multiply_adds(path, shape, outputs, draws) <= bound,
    )
    settings = SearchSettings.of(problem, template)
    candidates = chain_candidates(problem, template, kl_weight(problem))[-1:]
    (origin,) = nas.begin_search(problem, run, candidates, space, settings, draws)
    if run.is_hurried:
        return train_final(problem, run, origin, draws)

    # 1. The search chooses the widths, the activations and the Bayesian tail.
    search_problem = nas.rows_to_search(problem, run)
    outliers = nas.make_outliers(search_problem, run, settings)
    search = nas.bilevel_search(search_problem, run, origin, space, settings, outliers, draws)
    found = search.best()
    record = nas.search_record(problem, run, search, nas.among_rivals(run, search, found))

    # 2. The network in its own shape is tuned, or left as it came if that validates best.
    time_share = _TUNING_TIME_SHARE * final_time_share(run)
    tuning = train(problem, run, "tuning", origin, time_share)
    tuned = tuning.best

    # 3. The network found learns from it, with exits after its later blocks, and is pruned.
    assert isinstance(found, OwnArchitecture)
    deep = replace(found, exits=exits[len(exits) // 3 :])
    deep = deep.pruned(deep.depth)  # `max_depth` may leave layers after the last exit
    allowed = run.budget.largest_allowed(deep) if run.budget else deep
    loss = replace(origin.schedule.loss, teacher=Teaching([tuned], float(tuning.best_nll)))
    candidate = dun.candidate(problem, allowed, loss)
    adapted = dun.pruned(replace(train_final(problem, run, candidate, draws), record=record), rule)

    # 4. It is served if it is as good, or if the other breaks a limit.
    nlls = [dun.nll_by_depth(each, problem.validation)[-1] for each in (adapted.network, tuned)]
    if run.fallbacks or problem.settings.is_given("max_depth") or nlls[0] <= nlls[1]:
        return adapted
    run.note("No change of shape did better on the validation rows, so the network keeps its own.")
    course = {name: part for name, part in record.items() if name != "finalists"}
    return Trained(tuned, problem, origin, adapted.seconds, draws, course)

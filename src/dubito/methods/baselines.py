"""The four baselines of Wang et al. (2022), on that paper's templates.

They differ only in their recipes:

- `plain` is one network with fixed weights.
- `ensemble` has several members (Lakshminarayanan, Pritzel and Blundell, 2017).
- `dropout` is Monte Carlo dropout (Gal and Ghahramani, 2016).
- `bayes` is Bayes by Backprop (Blundell et al., 2015), in all layers or in the last few.
"""

from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.trials import Trained, train_template


def fit(problem: Problem, run: Run) -> Trained:
    return train_template(problem, run, problem.candidate(problem.template))

"""Pricing motor policies: a claim rate for each year of cover, and then the size of a claim."""

import numpy as np
import pandas as pd

import dubito

rng, rows = np.random.default_rng(0), 8000
policies = pd.DataFrame(
    {
        "age": rng.integers(18, 85, rows),
        "value": rng.lognormal(9.5, 0.5, rows).round(),
        "region": rng.choice(["city", "town", "country"], rows),
        "model_year": rng.integers(2010, 2025, rows),
        "years": rng.uniform(0.02, 1, rows),
    }
)
age, value, region, _, years = (column for _, column in policies.items())
rate = np.exp(-1 - (age - 40) / 40 + 0.3 * np.log(value / 13_000) + 0.4 * (region == "city"))
claims = rng.poisson(rate * years)
costs = rng.gamma(2 * claims, value / 20)  # of all a policy's claims, so mostly 0
train, test = slice(5000), slice(5000, None)

# The rate never rises with age, and never falls with the car's value. Next year's models are
# expected, and the intervals and the false alarms hold in each region.
options = {"always_familiar": ["model_year"], "effort": "quick", "random_state": 0}
frequency = dubito.Regressor(monotone={"age": -1, "value": +1}, **options)
frequency.fit(policies[train], claims[train], exposure="years", subgroups=["region"])

scores = frequency.evaluate(policies[test], claims[test])
print(scores[["actual_over_expected", "poisson_deviance", "gini", "coverage"]].round(3))
frequency.report("claims.html", policies[test], claims[test])  # with the lift
frequency.export_onnx("claims.onnx")

# The mean cost of a claim is a rate too, whose exposure is the number of claims.
claimed = (
    policies.drop(columns="years").assign(claims=claims, cost=costs)[train].query("claims > 0")
)
severity = dubito.Regressor(monotone={"value": +1}, **options)
severity.fit(claimed.drop(columns="cost"), claimed["cost"], exposure="claims")

# One day, one year, an older driver, and an age that is a typing error.
quotes = pd.DataFrame(
    {"age": [20, 20, 60, 600], "value": 15_000, "region": "city", "years": [1 / 365, 1, 1, 1]}
).assign(model_year=2026)
answers = frequency.assess(quotes, reasons=True)
answers["premium"] = answers["prediction"] * severity.predict(quotes.assign(claims=1))
print(
    answers[["prediction", "lower", "upper", "premium", "decision", "reason"]].round(3).to_string()
)

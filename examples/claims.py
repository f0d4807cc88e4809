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
        "years": rng.uniform(0.02, 1, rows),
    }
)
age, value, region, years = (column for _, column in policies.items())
rate = np.exp(-1 - (age - 40) / 40 + 0.3 * np.log(value / 13_000) + 0.4 * (region == "city"))
claims = rng.poisson(rate * years)
costs = rng.gamma(2 * claims, value / 20)  # of all a policy's claims, so mostly 0
train, test = slice(5000), slice(5000, None)

# The rate never rises with age, and never falls with the car's value.
frequency = dubito.Regressor(monotone={"age": -1, "value": +1}, effort="quick", random_state=0)
frequency.fit(policies[train], claims[train], exposure="years")

expected, exposure = frequency.predict(policies[test]), years[test]
print(f"Actual over expected: {claims[test].sum() / expected.sum():.3f}")
print(f"Poisson deviance: {dubito.metrics.deviance(claims[test], expected, exposure=exposure):.3f}")
print(f"Gini: {dubito.metrics.gini(claims[test], expected, exposure=exposure):.3f}")
frequency.report("claims.html", policies[test], claims[test], by="region")  # with the lift
frequency.export_onnx("claims.onnx")

# The mean cost of a claim is a rate too, whose exposure is the number of claims.
claimed = (
    policies.drop(columns="years").assign(claims=claims, cost=costs)[train].query("claims > 0")
)
severity = dubito.Regressor(monotone={"value": +1}, effort="quick", random_state=0)
severity.fit(claimed.drop(columns="cost"), claimed["cost"], exposure="claims")

# One day, one year, an older driver, and an age that is a typing error.
quotes = pd.DataFrame(
    {"age": [20, 20, 60, 600], "value": 15_000, "region": "city", "years": [1 / 365, 1, 1, 1]}
)
answers = frequency.assess(quotes, reasons=True)
answers["premium"] = answers["prediction"] * severity.predict(quotes.assign(claims=1))
print(
    answers[["prediction", "lower", "upper", "premium", "decision", "reason"]].round(3).to_string()
)

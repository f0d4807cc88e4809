"""A skewed regression with intervals: most customers claim nothing, and a few claim a lot."""

import numpy as np
import pandas as pd

import dubito

rng, rows = np.random.default_rng(0), 5000
X = pd.DataFrame({"age": rng.integers(18, 85, rows), "smoker": rng.random(rows) < 0.2})
risk = (X["age"] - 50) / 20 + X["smoker"]
y = (rng.logistic(size=rows) < risk - 0.5) * rng.lognormal(6 + risk / 2, 0.8)
X_train, y_train, X_test, y_test = X[:2000], y[:2000], X[2000:], y[2000:]

# The fit finds the spike at zero and the bound, and chooses a likelihood to suit them.
model = dubito.Regressor(effort="quick", random_state=0).fit(X_train, y_train)

lower, upper = model.predict_interval(X_test, coverage=0.9).T
print(f"Covered: {((lower <= y_test) & (y_test <= upper)).mean():.1%}. Lowest end: {lower.min()}.")
print(f"Predicted total over true total: {model.predict(X_test).sum() / y_test.sum():.2f}")

# The last customer's age is a typing error.
customers = pd.DataFrame({"age": [25, 75, 750], "smoker": [False, True, True]})
answers = model.assess(customers, max_width=3000, reasons=True)
answers[["median", "q_0.99"]] = model.predict_quantiles(customers, [0.5, 0.99])
shown = answers[["prediction", "median", "lower", "upper", "q_0.99", "decision", "reason"]]
print(shown.round().to_string())

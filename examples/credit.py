"""A credit table, from a raw file to costs, reasons and drift. It writes to the current folder."""

import numpy as np
import pandas as pd

import dubito

# Made-up loans, spelled as a bank's export would be: an identifier, currency, dates and gaps.
rng, rows = np.random.default_rng(0), 3000
income, debt = rng.lognormal(10.5, 0.4, rows), rng.beta(2, 5, rows)
risk = 12 * debt - 3 * np.log(income) + 27 + rng.logistic(size=rows)
pd.DataFrame(
    {
        "loan_id": [f"L{row:05}" for row in range(rows)],
        "opened": pd.date_range("2023-01-01", periods=rows, freq="6h").strftime("%d %B %Y"),
        "income": [f"${amount:,.0f}" for amount in income],
        "debt_ratio": np.where(rng.random(rows) < 0.05, "?", debt.round(3).astype(str)),
        "region": rng.choice(["north", "south", "west"], rows),
        "status": np.where(risk > 0, "bad", "good"),
    }
).to_csv("loans.csv", index=False)

X = pd.read_csv("loans.csv")
y = X.pop("status")
X_old, y_old, X_new, y_new = X[:2400], y[:2400], X[2400:], y[2400:]

# With `time`, the latest rows calibrate, as suits a model for later ones.
model = dubito.Classifier(effort="quick", column_types={"loan_id": "id"}, random_state=0)
model.fit(X_old, y_old, time="opened")

# A bad loan costs 8, a lost customer 1, and asking an underwriter 0.7.
terms = {"costs": {"bad": 8, "good": 1}, "refer_cost": 0.7}
answers = model.assess(X_new, reasons=True, **terms)
print(answers["decision"].value_counts())
print(answers.query("decision != 'accept'").groupby("decision")["reason"].first().to_list())
print(model.explain(X_new.head(3), label="bad").round(3))

# Next quarter, a feed sends monthly incomes. No labels are needed to see it.
monthly = X_new.assign(income=income[2400:] / 12)
print(model.drift(monthly).query("drifted"))

model.report("loans.html", X_new, y_new, by="region", positive_label="bad", **terms)
model.save("loans.dubito")

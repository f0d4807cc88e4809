import pandas as pd
from sklearn.datasets import load_iris

import dubito


def test_the_export_decides_by_the_same_costs(served):
    X, numbers = load_iris(return_X_y=True, as_frame=True)
    y = numbers.map(dict(enumerate("abc")))
    config = dubito.Config(epochs=10, learning_rate=0.01)
    model = dubito.Classifier(method="plain", config=config, random_state=0).fit(X, y)
    costs = pd.DataFrame([[0, 1, 2], [30, 0, 20], [3, 1, 0]], list("abc"), list("abc"))
    options = {"costs": costs, "refer_cost": 0.5}
    service = served(model, **options)
    answers = service.assert_answers_as(model, X, **options)
    assert (answers["prediction"] != model.predict(X)).any()
    assert {"accept", "refer"} <= set(answers["decision"])
    assert service.facts["policy"]["costs"] == costs.to_numpy().tolist()

import numpy as np
import pytest

from dubito.predictive.conformal import largest_residual, least_plausibility, plausibility


@pytest.mark.parametrize(("rows", "covered"), [(10, 9), (20, 18), (25, 23), (100, 90)])
def test_leaving_each_row_out_covers_exactly_the_promised_share(rows, covered):
    scores = np.linspace(0.01, 0.99, rows)
    others = [np.delete(scores, i) for i in range(rows)]
    assert (scores <= [largest_residual(rest, 0.9) for rest in others]).sum() == covered
    assert (scores >= [least_plausibility(rest, 0.9) for rest in others]).sum() == covered


def test_too_few_rows_give_every_label_and_a_finite_growing_interval():
    scores = np.array([0.2, 0.5, 0.9])
    assert least_plausibility(scores, 0.9) == 0
    widths = [largest_residual(scores, coverage) for coverage in (0.75, 0.9, 0.999999)]
    assert widths == pytest.approx([0.9, 1.645, 4.892], abs=1e-3)


def test_the_likeliest_label_meets_any_threshold():
    assert plausibility(np.array([[0.4, 0.4, 0.2]])).tolist() == [[1, 0.4, 0.2]]

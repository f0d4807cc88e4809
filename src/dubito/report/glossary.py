"""What each score is called in the report, and what it means."""

from collections.abc import Collection

SCORES = {
    "cost": ("Cost", "Mean cost of a row, if every prediction is acted on"),
    "cost_with_referrals": ("Cost with referrals", "The same, if rows not accepted are referred"),
    "accuracy": ("Accuracy", "Share of predictions that are right"),
    "f1": ("F1", "Balance of precision and recall; higher is better"),
    "auroc": ("AUROC", "How well the probabilities rank the rows; 0.5 is chance"),
    "rmse": ("RMSE", "Root mean squared error, in the target's units"),
    "nll": ("NLL", "Negative log-likelihood; lower is better"),
    "brier": ("Brier", "Squared error of the probabilities; lower is better"),
    "crps": ("CRPS", "Error of the whole distribution, in the target's units"),
    "ece": ("ECE", "Mean gap between confidence and accuracy"),
    "rce": ("RCE", "Calibration error of the standard deviation; 0 is best"),
    "tce": ("TCE", "The same, for the smallest and the largest errors"),
    "coverage": ("Coverage", "Share of sets or intervals that hold the truth"),
    "set_size": ("Set size", "Labels in a prediction set, on average"),
    "width": ("Width", "Mean width of the intervals"),
    "aurc": ("AURC", "Area under the risk and coverage curve; lower is better"),
    "accepted": ("Accepted", "Share of rows that need no second look"),
    "accepted_error": ("Error if accepted", "Share of the accepted predictions that are wrong"),
    "accepted_rmse": ("RMSE if accepted", "RMSE of the accepted rows"),
    "unfamiliar": ("Unfamiliar", "Share of rows unlike the training rows"),
    "known_bad_caught": ("Known-bad caught", "Share of such examples flagged, each held out"),
    "ood_auroc": ("Foreign AUROC", "How well novelty tells the foreign rows apart"),
    "ood_fpr_at_95": ("Foreign FPR at 95%", "Foreign rows that pass where 95% of these rows do"),
    "ood_unfamiliar": ("Foreign unfamiliar", "Share of the foreign rows called unfamiliar"),
    "delta_certainty": ("Delta certainty", "Drop in mean confidence on the foreign rows"),
    "delta_std": ("Delta std", "Rise in mean standard deviation on the foreign rows"),
}

# The two that can be marked come first, where a narrow window still shows them.
_BY_SLICE = ("coverage", "unfamiliar", "cost", "accuracy", "auroc", "rmse", "accepted")


def slice_columns(scores: Collection[str]) -> list[str]:
    """Those of a model's scores that a table of subgroups or periods shows."""
    return [name for name in (*_BY_SLICE, "accepted_error") if name in scores]


def explain(score: str) -> tuple[str, str]:
    """The title and the meaning of a score."""
    if label := score.partition("coverage_")[2]:
        return f"Coverage of “{label}”", "Coverage within this class"
    return SCORES.get(score, (score, ""))

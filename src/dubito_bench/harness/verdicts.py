"""Rules by which results decide a claim."""

from collections.abc import Mapping

from dubito_bench.harness.suite import Verdict


def among_highest(scores: Mapping[str, float], contender: str, places: int = 1) -> Verdict:
    """Whether the contender is within the first `places`. A tie counts against it."""
    place = sum(score >= scores[contender] for score in scores.values())
    return Verdict(place <= places, listed(dict(sorted(scores.items(), key=lambda s: -s[1]))))


def among_lowest(scores: Mapping[str, float], contender: str, places: int = 1) -> Verdict:
    """As `among_highest`, where lower is better."""
    place = sum(score <= scores[contender] for score in scores.values())
    return Verdict(place <= places, listed(dict(sorted(scores.items(), key=lambda s: s[1]))))


def all_of(verdicts: Mapping[str, Verdict]) -> Verdict:
    evidence = "; ".join(f"{name}: {verdict.evidence}" for name, verdict in verdicts.items())
    return Verdict(all(verdict.held for verdict in verdicts.values()), evidence)


def listed(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {score:.4g}" for name, score in scores.items())

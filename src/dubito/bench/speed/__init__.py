"""What answering and fitting cost, as ratios of contenders that take turns in one run."""

from dubito.bench.harness.suite import Suite
from dubito.bench.speed.report import report
from dubito.bench.speed.runs import runs

SUITE = Suite(title="Speed", runs=runs, report=report)

"""What answering and fitting cost, as ratios of contenders that take turns in one run."""

from dubito_bench.harness.suite import Suite
from dubito_bench.speed.report import report
from dubito_bench.speed.runs import runs

_REMARKS = """
### Remarks

- A fit neither quantises nor distils. Int8 is slower on one set and only a little faster on the
  other. The teacher helps, but takes over five times as long to train as the default `auto`.
- `cifar10-wider` was timed while other work shared the cores.
"""

SUITE = Suite(title="Speed", runs=runs, report=report, remarks=_REMARKS)

# moved
from dubito.predictive.gaussian import Regression as Regression
from dubito.predictive.value_task import HeldOutValues as HeldOutValues, ValueTask as ValueTask

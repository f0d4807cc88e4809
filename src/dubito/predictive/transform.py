# moved
from dubito.predictive.gaussian import TargetTransform as TargetTransform

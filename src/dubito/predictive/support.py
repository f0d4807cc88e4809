# moved
from dubito.predictive.geometry import Gaps as Gaps

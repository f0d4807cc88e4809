# moved
from dubito.predictive.domain import Region as Region

# moved
from dubito.predictive.domain import Domain as Domain

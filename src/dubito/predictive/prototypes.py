# moved
from dubito.predictive.profile import prototypes as prototypes

# moved
from dubito.predictive.geometry import Prototypes as Prototypes, Whitening as Whitening

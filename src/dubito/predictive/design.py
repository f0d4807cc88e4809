# moved
from dubito.predictive.conformal import Design as Design

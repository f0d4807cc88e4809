# moved
from dubito.predictive.histogram import Bins as Bins

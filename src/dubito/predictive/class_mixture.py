# moved
from dubito.predictive.mixture import ClassMixture as ClassMixture
from dubito.predictive.classification import base_rates as base_rates

# moved
from dubito.predictive.gaussian import GaussianMixture as GaussianMixture, Marginal as Marginal

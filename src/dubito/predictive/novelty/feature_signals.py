# moved
from dubito.predictive.novelty.network_signals import Direction as Direction

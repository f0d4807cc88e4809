# moved
from dubito.predictive.novelty.network_signals import PixelRarity as PixelRarity

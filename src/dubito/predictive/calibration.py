# moved
from dubito.predictive.mixture import fit_temperature as fit_widening

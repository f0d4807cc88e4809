# moved
from dubito.predictive.value_task import UNBOUNDED as UNBOUNDED, Bounds as Bounds, atoms_of as atoms_of, clipped as clipped, described as described, found_bounds as found_bounds

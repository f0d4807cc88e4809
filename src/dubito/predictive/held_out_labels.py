# moved
from dubito.predictive.classification import HeldOutLabels as HeldOutLabels, nonconformity as nonconformity

# moved
from dubito.predictive.novelty.detector import Allowances as Allowances

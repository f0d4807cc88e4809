# moved
from dubito.predictive.policy import Costs as Costs, class_number as class_number

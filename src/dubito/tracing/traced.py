# moved
from dubito.tracing import ROWS as ROWS
from dubito.tracing import Traced as Traced
from dubito.tracing import as_tensor as as_tensor
from dubito.tracing import declared as declared
from dubito.tracing import tensor_type as tensor_type

# moved
from dubito.runtime.network import Pass as Pass
from dubito.runtime.labelled import StandIn as StandIn

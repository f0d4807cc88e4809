# moved
from dubito.nn.layers import Linear as Linear

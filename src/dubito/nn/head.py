# moved
from dubito.nn.layers import activation as activation
from dubito.nn.layers import dropout_mask as dropout_mask
from dubito.nn.network import OUTPUT_GAIN as OUTPUT_GAIN
from dubito.nn.network import Dense as Dense
from dubito.nn.network import FrozenDense as FrozenDense
from dubito.nn.network import Head as Head
from dubito.nn.network import Particles as Particles
from dubito.nn.network import Sampling as Sampling

# moved
from dubito.nn.layers import Conv as Conv
from dubito.nn.layers import mixed_precision as mixed_precision

# moved
from dubito.nn.freezing import exported as exported

# moved
from dubito.nn.freezing import freeze as freeze

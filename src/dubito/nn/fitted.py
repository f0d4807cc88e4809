# moved
from dubito.nn.freezing import FittedModule as FittedModule

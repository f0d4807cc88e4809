# moved
from dubito.data.pictures import Framing as Framing

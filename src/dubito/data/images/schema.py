# moved
from dubito.data.images import SMALLEST_SIDE as SMALLEST_SIDE
from dubito.data.images import ImageSchema as ImageSchema
from dubito.data.images import ImageSize as ImageSize
from dubito.data.images import backbone_advice as backbone_advice
from dubito.data.images import checked_size as checked_size

# moved
from dubito.data.encoded import Schema as Schema
from dubito.data.features import Extractor as Extractor
from dubito.data.table import cells_of as cells_of
from dubito.data.table import columns_of as columns_of
from dubito.data.training import Reader as Reader
from dubito.data.training import as_raw as as_raw
from dubito.data.training import for_own_network as for_own_network
from dubito.data.training import types_on_images as types_on_images

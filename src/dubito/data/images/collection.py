# moved
from dubito.data.images import FOLDER as FOLDER
from dubito.data.images import MAX_STORED_BYTES as MAX_STORED_BYTES
from dubito.data.images import Images as Images
from dubito.data.images import as_images as as_images
from dubito.data.images import find_images as find_images
from dubito.data.images import store as store

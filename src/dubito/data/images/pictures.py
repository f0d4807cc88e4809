# moved
from dubito.data.pictures import KINDS as KINDS
from dubito.data.pictures import SUFFIXES as SUFFIXES
from dubito.data.pictures import UNREAD_SUFFIXES as UNREAD_SUFFIXES
from dubito.data.pictures import Shape as Shape
from dubito.data.pictures import is_image_name as is_image_name
from dubito.data.pictures import png_text as png_text

# moved
from dubito.review.plots import BLUE as BLUE
from dubito.review.plots import INK as INK
from dubito.review.plots import ORANGE as ORANGE
from dubito.review.plots import house_style as house_style
from dubito.review.plots import new_axes as new_axes

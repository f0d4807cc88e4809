# moved
from dubito.data.pictures import REGIONS as REGIONS
from dubito.data.pictures import pixel_statistics as pixel_statistics
from dubito.data.pictures import statistic_names as statistic_names

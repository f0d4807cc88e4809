# moved
from dubito.data.features import Backbone as Backbone
from dubito.data.features import Trial as Trial

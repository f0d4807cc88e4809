# moved
from dubito.data.features import EncodedFeatures as EncodedFeatures
from dubito.data.features import FeatureSchema as FeatureSchema

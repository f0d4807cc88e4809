# moved
from dubito.export import export_model as export_model

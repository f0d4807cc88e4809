# moved
from dubito.predictive.domain import Calendar as Calendar

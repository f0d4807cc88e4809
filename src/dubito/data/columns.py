# moved
from dubito.data.categories import MAX_LEVELS as MAX_LEVELS
from dubito.data.categories import CategoryColumn as CategoryColumn
from dubito.data.dates import DateColumn as DateColumn
from dubito.data.numbers import NumberColumn as NumberColumn

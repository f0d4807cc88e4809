# moved
from dubito.data.dates import holds_dates as holds_dates
from dubito.data.dates import read_dates as read_dates
from dubito.data.numbers import holds_numbers as holds_numbers
from dubito.data.numbers import holds_plain_numerals as holds_plain_numerals
from dubito.data.numbers import parse_numbers as parse_numbers
from dubito.data.numbers import read_numerals as read_numerals

# moved
from dubito.data.table import TableSchema as TableSchema
from dubito.data.table import as_table as as_table

"""How strange a row is, and why."""

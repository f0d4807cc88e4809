"""A recipe for each method turns the settings and the size of the data into a plan."""

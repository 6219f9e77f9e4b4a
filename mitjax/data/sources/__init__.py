"""One module for each kind of data: how its files are found and read."""

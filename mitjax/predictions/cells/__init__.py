"""From bytes to named columns, by library calls. Nothing here knows what a column means."""

"""A grid of runs, trained in this process, in workers on this machine, or on a Ray cluster."""

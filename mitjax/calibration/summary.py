from mitjax.calibration.bins import NUM_BINS as NUM_BINS

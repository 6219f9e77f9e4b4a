from mitjax.calibration.intervals import resample as resample

from mitjax.calibration.metrics import separation as separation

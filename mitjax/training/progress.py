from mitjax.training.checkpoint_format import Progress as Progress

from mitjax.training.checkpoint_format import PROGRESS as PROGRESS

from mitjax.runs.experiment import run_experiment as run_experiment

"""Sets the whole process up for training. A command owns its process, and `mitjax.train` does not."""

import signal

from mitjax.training import compilation_cache, cpu_memory
from mitjax.training.loop import Hooks


def take_over() -> Hooks:
    """Call after `cpu_memory.prepare` and after joining other hosts, but before anything compiles."""
    compilation_cache.use_cache()
    # Slurm can send SIGUSR1 ahead of a job's time limit. Under nohup a hang-up is ignored, and must stay so.
    signals = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    return Hooks(signals, tune_memory=cpu_memory.kept_between_steps)

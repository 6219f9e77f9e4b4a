"""A worker's own process. Its arguments are the descriptor of its connection, and then its cores."""

import contextlib
import os
import queue
import signal
import sys
import threading
from multiprocessing.connection import Connection

from mitjax.exit_status import exit_status


def _serve(connection: Connection) -> None:
    from mitjax.sweeps.sweep import report_failure, run_cell
    from mitjax.training import cpu_memory, process
    from mitjax.training.trainer import TrainerCache

    requests: queue.SimpleQueue = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, requests), daemon=True).start()
    cpu_memory.prepare()
    has_run_config_file, trainers = False, TrainerCache()
    while True:
        config_file, cell = requests.get()
        try:
            if not has_run_config_file:
                config_file.run()
                has_run_config_file, hooks = True, process.take_over()
        except Exception as error:
            connection.send(report_failure(cell, error))
        else:
            connection.send(run_cell(cell, hooks, trainers))


def _listen(connection: Connection, requests: queue.SimpleQueue) -> None:
    """Stops this process when the sweep hangs up, so that not even a killed sweep leaves a run training."""
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                requests.put(connection.recv())
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The sweep gets Ctrl-C too, and hangs up.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    descriptor, *cores = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    if cores:  # Before NumPy and JAX are imported: threads that have started would stay on all cores.
        os.sched_setaffinity(0, cores)
    raise SystemExit(exit_status(lambda: _serve(Connection(descriptor))))

"""A worker's own process. Its arguments are the descriptor of its connection, and then its cores."""

import contextlib
import ctypes
import os
import queue
import signal
import sys
import threading
from multiprocessing.connection import Connection

from mitjax.exit_status import exit_status

_PR_SET_PDEATHSIG = 1  # From prctl.h


def _serve(connection: Connection) -> None:
    from mitjax.sweeps.outcomes import report_failure, run_cell
    from mitjax.training import clusters, process
    from mitjax.training.trainer import TrainerCache

    requests: queue.SimpleQueue = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, requests), daemon=True).start()
    process.step_on_main_thread()
    hooks, trainers = None, TrainerCache()
    for config_file, cell in iter(requests.get, None):
        try:
            if hooks is None:
                clusters.require_given_gpus()
                config_file.run()
                hooks = process.take_over()
        except Exception as error:
            connection.send(report_failure(cell, error))
        else:
            connection.send(run_cell(cell, hooks, trainers))


def _listen(connection: Connection, requests: queue.SimpleQueue) -> None:
    """Only a sweep that was killed hangs up. To save first would keep the run's folder from its restart."""
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                requests.put(connection.recv())
    finally:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    if sys.platform == "linux":  # Unlike `_listen`, the kernel need not wait for code that holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The sweep gets Ctrl-C too, and sends SIGTERM.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    descriptor, *cores = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    if cores:  # Before NumPy and JAX are imported: threads that have started would stay on all cores.
        os.sched_setaffinity(0, cores)
    raise SystemExit(exit_status(lambda: _serve(Connection(descriptor))))

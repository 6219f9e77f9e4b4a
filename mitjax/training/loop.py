"""The training loop: steps, validation after each epoch, checkpoints, and stopping well."""

import collections
import contextlib
import dataclasses
import functools
import math
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mitjax import console
from mitjax.calibration.metrics import METRICS
from mitjax.calibration.predictions import from_logits
from mitjax.calibration.summary import NUM_BINS
from mitjax.data.batches import prefetch
from mitjax.errors import Interrupted, RunError, is_disk_full
from mitjax.training import hosts
from mitjax.training.checkpoints import Checkpoints
from mitjax.training.evaluation import Images, evaluate
from mitjax.training.progress import Progress
from mitjax.training.signals import StopRequest
from mitjax.training.step import TrainState
from mitjax.training.trainer import StepReport, Trainer, Votes

# The host reads a step's loss this many steps late, so the devices always have work queued.
_STEPS_IN_FLIGHT = 2
_SECONDS_BETWEEN_CHECKPOINTS = 120
_LOGGED_METRICS = ("accuracy", "nll", "ece")


class Hooks(NamedTuple):
    """What the program that owns the process adds to the loop.

    Attributes:
        stop_signals: The signals on which the loop saves and raises `Interrupted`.
        on_epoch: Gets each epoch's line of the log.
        tune_memory: A context that is entered after the first step. What it yields is called after each.
    """

    stop_signals: Sequence[int] = ()
    on_epoch: Callable[[dict[str, Any]], object] | None = None
    tune_memory: Callable[[], contextlib.AbstractContextManager[Callable[[], None]]] = lambda: (
        contextlib.nullcontext(lambda: None)
    )


class Loop:
    """Trains from the newest checkpoint to the end. Every host takes the same path through it."""

    _state: TrainState

    def __init__(
        self,
        trainer: Trainer,
        checkpoints: Checkpoints,
        write_logs: Callable[[Progress], None],
        hooks: Hooks,
    ) -> None:
        self._trainer, self._devices = trainer, trainer.devices
        self._checkpoints, self._checkpoint_every_steps = checkpoints, trainer.config.checkpoint_every_steps
        self._write_logs, self._hooks = write_logs, hooks
        self._in_flight: collections.deque[StepReport] = collections.deque()
        self._votes_on_devices = functools.cache(lambda votes: self._devices.replicate(np.int32(votes)))
        self._agreed = Votes()
        self._restore()
        self._counted_at = self._saved_at = time.monotonic()

    def run(self) -> None:
        total = self._trainer.total_steps
        self._log()
        with (
            StopRequest(self._hooks.stop_signals) as stop,
            contextlib.closing(prefetch(self._trainer.batch, range(self.progress.step, total))) as batches,
            console.progress_bar(total=total, initial=self.progress.step, unit="step", smoothing=0.02) as bar,
            contextlib.ExitStack() as once_compiled,
        ):
            for count, batch in enumerate(batches):
                self._state, report = self._trainer.step(
                    self._state, batch, self._votes_on_devices(self._votes(stop))
                )
                self._in_flight.append(jax.copy_to_host_async(report))
                self._after_step(stop)
                if count == 0:
                    bar.unpause()  # Leaves the compilation out of the estimate of the time that remains.
                    tidy_memory = once_compiled.enter_context(self._hooks.tune_memory())
                tidy_memory()
                bar.set_description(self._status(), refresh=False)
                bar.update()
                if self._agreed.stop_signal:
                    break
            if self._saved_step != self.progress.step:
                self._save()
            number = max(hosts.gather(stop.signal_number))
        if number:
            raise Interrupted(
                f"Stopped by {signal.Signals(number).name} and saved at step {self.progress.step:,} "
                f"of {total:,}. Run the same command again to resume.",
                number,
            )

    def evaluate(self, sets: Mapping[str, Images]) -> dict[str, np.ndarray]:
        logits = evaluate(self._trainer.predictor(self._state), sets)
        if not all(np.isfinite(each).all() for each in logits.values()):
            raise self._diverged("The model's outputs are not finite")
        return logits

    def _restore(self) -> None:
        state, progress = self._trainer.initial_state, Progress()
        found = hosts.together(lambda: self._checkpoints.restore_newest(state) if hosts.is_leader() else None)
        state, progress = found or (state, progress)
        was_found, fields = hosts.gather([found is not None, dataclasses.asdict(progress)])[0]
        self.progress = Progress(**fields)
        self._saved_step = self.progress.step if was_found else None
        self._state = self._devices.replicate(hosts.from_leader(state))
        if was_found:
            console.status(f"Resuming from step {self.progress.step:,} of {self._trainer.total_steps:,}.")

    def _votes(self, stop: StopRequest) -> Votes:
        is_overdue = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        return Votes(stop.signal_number, int(self._checkpoint_every_steps is None and is_overdue))

    def _after_step(self, stop: StopRequest) -> None:
        step = self.progress.step + len(self._in_flight)
        self._collect_reports(keep=_STEPS_IN_FLIGHT)
        if hosts.is_alone():
            self._agreed = self._votes(stop)
        ends_epoch = step % self._trainer.steps_per_epoch == 0
        is_scheduled = self._checkpoint_every_steps and step % self._checkpoint_every_steps == 0
        if ends_epoch or is_scheduled or any(self._agreed):
            self._collect_reports(keep=0)
        if ends_epoch:
            self._finish_epoch()
        if is_scheduled or self._agreed.save:
            self._save()

    def _collect_reports(self, keep: int) -> None:
        """Waits for all but the last `keep` steps, and takes in their losses and votes."""
        while len(self._in_flight) > keep:
            report = self._devices.fetch(self._in_flight.popleft())
            self.progress.step += 1
            if not math.isfinite(report.loss):
                raise self._diverged(f"The loss is not finite ({report.loss})")
            self.progress.epoch_loss_sum += float(report.loss)
            self._agreed = Votes(*map(max, self._agreed, report.votes.tolist()))

    def _finish_epoch(self) -> None:
        progress, val = self.progress, self._trainer.dataset.val
        rows = (
            from_logits(self.evaluate({"val": val})["val"], val.labels).rows(NUM_BINS) if len(val) else None
        )
        self._count_time()
        progress.history.append(
            {
                "epoch": len(progress.history) + 1,
                "step": progress.step,
                "learning_rate": float(f"{self._trainer.schedule(progress.step - 1):.6g}"),
                "train_loss": progress.epoch_loss_sum / self._trainer.steps_per_epoch,
                **{f"val_{name}": rows and METRICS[name].measure(rows) for name in _LOGGED_METRICS},
                "seconds": round(progress.seconds, 3),
                "time": round(time.time(), 3),
            }
        )
        progress.epoch_loss_sum = 0.0
        self._log()
        if self._hooks.on_epoch:
            try:
                hosts.together(self._hooks.on_epoch, dict(progress.history[-1]))
            except BaseException:
                self._save()  # Raising is how a callback stops a run, which must be able to resume.
                raise

    def _log(self) -> None:
        self._write(lambda: self._write_logs(self.progress))

    def _save(self) -> None:
        state = self._devices.fetch(self._state)
        # The last update can be the one that diverged, before any loss shows it.
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state.weights)):
            raise self._diverged("The weights are not finite")
        self._count_time()
        self._write(lambda: self._checkpoints.save(state, self.progress))
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()
        self._agreed = self._agreed._replace(save=0)

    def _write(self, write: Callable[[], None]) -> None:
        try:
            hosts.on_leader(write)
        except Exception as error:
            if not is_disk_full(error) and not isinstance(error, OSError):
                raise
            cause = (
                "The disk is full" if is_disk_full(error) else f"The run's folder cannot be written ({error})"
            )
            raise RunError(
                f"{cause}, so the run stops at step {self.progress.step:,}. {self._what_is_kept()}\n"
                "Free some space or mend the folder, then run the same command again."
            ) from error

    def _count_time(self) -> None:
        now = time.monotonic()
        self.progress.seconds += now - self._counted_at
        self._counted_at = now

    def _status(self) -> str:
        history, epochs = self.progress.history, self._trainer.total_steps // self._trainer.steps_per_epoch
        status = f"epoch {min(len(history) + 1, epochs)}/{epochs}"
        if history:
            status += f", loss {history[-1]['train_loss']:.3f}"
            status += "" if (accuracy := history[-1]["val_accuracy"]) is None else f", val {accuracy:.1%}"
        return status

    def _diverged(self, symptom: str) -> RunError:
        return RunError(
            f"{symptom} at step {self.progress.step:,}: training diverged. {self._what_is_kept()}\n"
            "Start a new run with a lower learning_rate, or with dtype=float32 or a larger method.margin."
        )

    def _what_is_kept(self) -> str:
        if self._saved_step is None:
            return "No checkpoint had been saved."
        return f"The last good checkpoint, of step {self._saved_step:,}, is kept."

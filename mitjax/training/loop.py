"""The training loop: steps, validation after each epoch, checkpoints, and stopping well."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import signal
import time
from collections.abc import Callable, Mapping
from typing import Self

import jax
import numpy as np

from mitjax import console
from mitjax.calibration.bins import NUM_BINS
from mitjax.calibration.metrics import METRICS
from mitjax.calibration.predictions import Rows, from_logits
from mitjax.errors import Interrupted, RunError, is_disk_full
from mitjax.training import hosts
from mitjax.training.bundles import Bundles
from mitjax.training.calls import Report, Votes
from mitjax.training.checkpoint_format import Progress
from mitjax.training.checkpoints import Checkpoints
from mitjax.training.evaluation import Batch, Images, Predictor, batches_of, evaluate, logits_of_batches
from mitjax.training.process import Hooks, StopRequest
from mitjax.training.trainer import Trainer

# The host reads a single step's loss this many steps late, so the devices always have work queued.
_STEPS_IN_FLIGHT = 2
_SECONDS_BETWEEN_CHECKPOINTS = 120
_LOGGED_METRICS = ("accuracy", "nll", "ece")


class _Writer:
    """Writes checkpoints and logs in a thread, in order. After one job has failed, it skips the others."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "writer")
        self._newest: dict[str, concurrent.futures.Future[None]] = {}
        self.failure: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def start(self, kind: str, job: Callable[[], None]) -> None:
        """The job replaces one of its kind that has not begun, so a slow disk builds up no queue."""
        if kind in self._newest:
            self._newest[kind].cancel()
        self._newest[kind] = self._thread.submit(self._run, job)

    def wait(self) -> None:
        """Returns once everything is written, or raises the first failure."""
        concurrent.futures.wait(self._newest.values())
        if self.failure:
            raise self.failure

    def _run(self, job: Callable[[], None]) -> None:
        try:
            if not self.failure:
                job()
        except Exception as error:  # Raised again by `wait`.
            self.failure = error


class Loop:
    """Trains from the newest checkpoint to the end. Every host takes the same path through it.

    `fold` is the title of a model that is trained only for its logits, and so is not saved at its end.
    """

    _bundles: Bundles

    def __init__(
        self,
        trainer: Trainer,
        checkpoints: Checkpoints,
        write_logs: Callable[[Progress], None],
        hooks: Hooks,
        fold: str | None = None,
    ) -> None:
        self._fold, self._in_fold = fold, f" in {fold}" if fold else ""
        self._trainer, self._devices, self._config = trainer, trainer.devices, trainer.config
        self._checkpoints, self._write_logs, self._hooks = checkpoints, write_logs, hooks
        self._writer, self._learning_rate = _Writer(), jax.jit(trainer.schedule)
        self._in_flight: collections.deque[tuple[range, Report]] = collections.deque()
        self._validation_batches: list[Batch] = []
        self._agreed = Votes()
        self._restore()
        self._counted_at = self._saved_at = time.monotonic()
        trainer.compute_features(self._bundles)

    def run(self) -> None:
        total, feeder = self._trainer.total_steps, self._trainer.feeder
        with (
            StopRequest(self._hooks.stop_signals) as stop,
            self._writer,
            contextlib.closing(feeder.inputs_from(self.progress.step, self._trainer.batches)) as calls,
            console.progress_bar(total=total, initial=self.progress.step, unit="step", smoothing=0.02) as bar,
            contextlib.ExitStack() as once_compiled,
        ):
            self._log()
            self._finish_writing()  # A folder that cannot be written is found before the first step.
            for count, (steps, inputs) in enumerate(calls):
                self._bundles, report = self._trainer.advance(self._bundles, steps, inputs, self._votes(stop))
                self._in_flight.append((steps, jax.copy_to_host_async(report)))
                self._after_call(steps.stop, stop)
                if count == 0:
                    bar.unpause()  # Leaves the compilation out of the estimate of the time that remains.
                    tidy_memory = once_compiled.enter_context(self._hooks.tune_memory())
                tidy_memory()
                bar.set_description(self._status(), refresh=False)
                bar.update(len(steps))
                if self._agreed.stop_signal:
                    break
            if not self._fold or any(hosts.gather(stop.signal_number)):
                self._save()
            self._finish_writing()
            number = max(hosts.gather(stop.signal_number))
        if number:
            raise Interrupted(
                f"Stopped by {signal.Signals(number).name} and saved at step {self.progress.step:,} "
                f"of {total:,}{self._in_fold}. Run the same command again to resume.",
                number,
            )

    def evaluate(self, sets: Mapping[str, Images]) -> dict[str, np.ndarray]:
        return {name: self._finite(logits) for name, logits in evaluate(self._predictor(), sets).items()}

    def _restore(self) -> None:
        state, progress = self._trainer.take_initial_state(), Progress()
        found = hosts.together(lambda: self._checkpoints.restore_newest(state) if hosts.is_leader() else None)
        state, progress = found or (state, progress)
        was_found, fields = hosts.gather([found is not None, dataclasses.asdict(progress)])[0]
        self.progress = Progress(**fields)
        # A save is begun by all hosts. Only the leader learns that it has ended.
        self._begun_save = self._saved_step = self.progress.step if was_found else None
        self._bundles = self._devices.replicate(hosts.from_leader(self._trainer.bundles_of(state)))
        if was_found:
            total = self._trainer.total_steps
            console.status(f"Resuming from step {self.progress.step:,} of {total:,}{self._in_fold}.")

    def _votes(self, stop: StopRequest) -> Votes:
        is_timed = self._config.checkpoint_every_steps is None
        is_overdue = is_timed and time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        # A save first waits for the writer, which is how all hosts hear of its failure.
        return Votes(stop.signal_number, int(is_overdue or self._writer.failure is not None))

    def _after_call(self, step: int, stop: StopRequest) -> None:
        self._collect_reports(keep=1 if self._trainer.feeder.steps_per_call > 1 else _STEPS_IN_FLIGHT)
        if hosts.is_alone():
            self._agreed = self._votes(stop)
        ends_epoch, every = step % self._trainer.steps_per_epoch == 0, self._config.checkpoint_every_steps
        is_scheduled = every and step % every == 0
        if ends_epoch or is_scheduled or any(self._agreed):
            self._collect_reports(keep=0)
        if ends_epoch:
            self._finish_epoch()
        if is_scheduled or self._agreed.save:
            self._save()

    def _collect_reports(self, keep: int) -> None:
        """Waits for all but the last `keep` calls, and takes in their losses and votes."""
        while len(self._in_flight) > keep:
            steps, report = self._in_flight.popleft()
            losses, votes = self._devices.fetch(report)
            for loss in losses[: len(steps)].tolist():
                self.progress.step += 1
                if not math.isfinite(loss):
                    raise self._diverged(f"The loss is not finite ({loss})")
                self.progress.epoch_loss_sum += loss
            self._agreed = Votes(*map(max, self._agreed, votes.tolist()))

    def _finish_epoch(self) -> None:
        progress, epoch = self.progress, len(self.progress.history) + 1
        is_due = epoch % self._config.validate_every_epochs == 0 or epoch == self._config.num_epochs
        rows = self._validate() if is_due and self._trainer.dataset.unseen.get("val") else None
        self._count_time()
        progress.history.append(
            {
                "epoch": epoch,
                "step": progress.step,
                "learning_rate": float(f"{float(self._learning_rate(progress.step - 1)):.6g}"),
                "train_loss": progress.epoch_loss_sum / self._trainer.steps_per_epoch,
                **{f"val_{name}": rows and METRICS[name].measure(rows) for name in _LOGGED_METRICS},
                "seconds": round(progress.seconds, 3),
                "time": round(time.time(), 3),
            }
        )
        progress.epoch_loss_sum = 0.0
        self._log()
        if self._hooks.on_epoch:
            self._finish_writing()  # The callback may read the run's files.
            try:
                hosts.together(self._hooks.on_epoch, dict(progress.history[-1]))
            except BaseException:
                self._save()  # Raising is how a callback stops a run, which must be able to resume.
                self._finish_writing()
                raise

    def _validate(self) -> Rows:
        val, predict = self._trainer.examples.val, self._predictor()
        if self._trainer.feeder.keeps_images and not self._validation_batches:
            self._validation_batches = list(batches_of(predict, val))
        logits = logits_of_batches(predict, self._validation_batches or batches_of(predict, val))
        return from_logits(self._finite(logits), val.labels).rows(NUM_BINS)

    def _predictor(self) -> Predictor:
        return self._trainer.predictor(self._bundles)

    def _finite(self, logits: np.ndarray) -> np.ndarray:
        if not np.isfinite(logits).all():
            raise self._diverged("The model's outputs are not finite")
        return logits

    def _log(self) -> None:
        if hosts.is_leader():
            self._writer.start("logs", functools.partial(self._write_logs, self.progress.snapshot()))

    def _save(self) -> None:
        """Training waits only for the copy to the host, and for the save before this one."""
        if self._begun_save == self.progress.step:
            return
        self._finish_writing()
        state = self._trainer.state_of(self._devices.fetch(self._bundles))
        # The last update can be the one that diverged, before any loss shows it.
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state.weights)):
            raise self._diverged("The weights are not finite")
        self._count_time()
        progress = self.progress.snapshot()

        def save() -> None:
            self._checkpoints.save(state, progress)
            self._saved_step = progress.step

        if hosts.is_leader():
            self._writer.start("checkpoint", save)
        self._begun_save, self._saved_at = progress.step, time.monotonic()
        self._agreed = self._agreed._replace(save=0)

    def _finish_writing(self) -> None:
        def wait() -> int | None:
            try:
                self._writer.wait()
            except Exception as error:
                if not is_disk_full(error) and not isinstance(error, OSError):
                    raise
                cause = (
                    "The disk is full"
                    if is_disk_full(error)
                    else f"The run's folder cannot be written ({error})"
                )
                raise RunError(
                    f"{cause}, so the run stops at step {self.progress.step:,}. {self._what_is_kept()}\n"
                    "Free some space or mend the folder, then run the same command again."
                ) from error
            return self._saved_step

        self._saved_step = hosts.on_leader(wait)

    def _count_time(self) -> None:
        now = time.monotonic()
        self.progress.seconds += now - self._counted_at
        self._counted_at = now

    def _status(self) -> str:
        history, epochs = self.progress.history, self._trainer.total_steps // self._trainer.steps_per_epoch
        status = self._fold or f"epoch {min(len(history) + 1, epochs)}/{epochs}"
        if history:
            status += f", loss {history[-1]['train_loss']:.3f}"
            accuracies = (
                line["val_accuracy"] for line in reversed(history[-self._config.validate_every_epochs :])
            )
            status += next((f", val {accuracy:.1%}" for accuracy in accuracies if accuracy is not None), "")
        return status

    def _diverged(self, symptom: str) -> RunError:
        self._finish_writing()
        return RunError(
            f"{symptom} at step {self.progress.step:,}{self._in_fold}: training diverged. "
            f"{self._what_is_kept()}\n"
            "Start a new run with a lower learning_rate, or with dtype=float32 or a larger method.margin."
        )

    def _what_is_kept(self) -> str:
        if self._saved_step is None:
            return "No checkpoint had been saved."
        return f"The last good checkpoint, of step {self._saved_step:,}, is kept."

"""Reports a transformers `Trainer`'s config, logs, non-finite values, checkpoints and failure."""

import atexit
import functools
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, Self

from transformers import TrainerCallback

from canonrep.integrations._recorder import Recorder, Target, harmless
from canonrep.reporting.reporter import Reporter

__all__ = ["ReporterCallback"]

# Places and labels that change from one launch to the next while the training stays the same.
_MAY_DIFFER = (
    "args.logging_dir",
    "args.output_dir",
    "args.resume_from_checkpoint",
    "args.run_name",
    "model._name_or_path",
    "model.architectures",
    "transformers_version",
)


class TrainingStoppedError(Exception):
    """Stands in for an exception that the `Trainer` did not show to its callbacks."""


class ReporterCallback(TrainerCallback):  # type: ignore[misc]
    """Add it with `ReporterCallback("reports").attach(trainer)`.

    `spool` is a folder, with `options` for its `Reporter`, or a Reporter that you open and close.
    """

    def __init__(self, spool: Target = "reports", **options: Any) -> None:
        self._recorder = Recorder(spool, options)
        self._wrapped = self._began = False

    @property
    def reporter(self) -> Reporter | None:
        """The Reporter while `train()` runs, for reports of your own."""
        return self._recorder.reporter

    def attach(self, trainer: Any) -> Self:
        """Add the callback, and wrap `trainer.train`, because no hook is told of an exception."""
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        trainer.train = functools.partial(self._train, trainer, trainer.train)
        return self

    def _train(self, trainer: Any, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._wrapped, self._began = True, False
        try:
            return train(*args, **kwargs)
        except BaseException as error:
            self._fail(trainer, error)
            raise
        finally:
            self._wrapped = False
            self._recorder.close()

    @harmless
    def _fail(self, trainer: Any, error: BaseException) -> None:
        if not self._began:  # Loading a checkpoint and sharding the model come before any hook.
            self._open(trainer.args, trainer.model)
        self._recorder.fail(error)

    def _open(self, args: Any, model: Any) -> None:
        self._began = True
        self._recorder.open(
            {"args": args, "model": getattr(model, "config", type(model).__name__)},
            rank=args.process_index,
            world_size=args.world_size,
            may_differ=_MAY_DIFFER,
        )

    def _close_unfinished(self) -> None:
        """End a training whose exception passed unseen, so that it does not count as finished."""
        atexit.unregister(self._close_unfinished)
        uncaught: Any = getattr(sys, "last_value", None)
        frames = traceback.walk_tb(getattr(uncaught, "__traceback__", None))
        if any(frame.f_globals.get("__name__") == "transformers.trainer" for frame, _ in frames):
            self._recorder.fail(uncaught)
        else:
            message = (
                "train() did not finish, and other code caught its exception; to record that "
                "exception, add the callback with ReporterCallback(...).attach(trainer)"
            )
            self._recorder.fail(TrainingStoppedError(message))
        self._recorder.close()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        is_watched = self._wrapped or not self._recorder.owns_reporter
        if not is_watched:
            self._close_unfinished()
        # With auto_find_batch_size, one call of train() begins several times.
        if not (self._wrapped and self._began):
            self._open(args, kwargs.get("model"))
        if not is_watched:
            atexit.register(self._close_unfinished)
        self._recorder.progress(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._recorder.progress(state.global_step)

    @harmless
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        self._recorder.log(logs or {}, state.global_step)

    @harmless
    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # A hyperparameter search saves each trial in a folder of its own.
        folder = os.path.join(args.output_dir, state.trial_name or "")
        path = os.path.join(folder, f"checkpoint-{state.global_step}")
        self._recorder.checkpoint(path if os.path.isdir(path) else folder, state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._wrapped:
            atexit.unregister(self._close_unfinished)
            self._recorder.close()

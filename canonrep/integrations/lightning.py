"""Reports a Lightning `Trainer`'s config, logs, non-finite values, checkpoints and failure.

No hook makes the host wait for a device, except at the steps where Lightning logs anyway.
"""

import importlib.util
import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from canonrep.integrations._recorder import Recorder, Target, harmless
from canonrep.reporting.reporter import Reporter

# The same classes ship under two names, and a Trainer wants those of its own package.
if "lightning" not in sys.modules and (
    "pytorch_lightning" in sys.modules or not importlib.util.find_spec("lightning")
):
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

__all__ = ["ReporterCallback"]

_TRAINER_SETTINGS = (
    "accumulate_grad_batches",
    "gradient_clip_val",
    "max_epochs",
    "max_steps",
    "precision",
)
_MOST_UNCHECKED_LOSSES = 1000


class ReporterCallback(Callback):  # type: ignore[misc]
    """Add it with `Trainer(callbacks=[ReporterCallback("reports")])`.

    `spool` is a folder, with `options` for its `Reporter`, or a Reporter that you open and close.
    """

    def __init__(self, spool: Target = "reports", **options: Any) -> None:
        self._recorder = Recorder(spool, options)
        self._losses: list[tuple[int, Any]] = []
        self._logged: dict[str, object] = {}
        self._logged_step = self._epoch = 0
        self._wrapped: list[tuple[object, str, object]] = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_losses": [], "_logged": {}, "_wrapped": []}

    @property
    def reporter(self) -> Reporter | None:
        """The Reporter from `setup` to the end of the stage, for reports of your own."""
        return self._recorder.reporter

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Open the Reporter. Until now, rank 0 may have run with no other rank in existence."""
        self._finish(None)  # In case an earlier stage got neither of its last hooks.
        config = {
            "model": type(pl_module).__name__,
            "hparams": pl_module.hparams,
            "data": getattr(trainer.datamodule, "hparams", None),
            "trainer": {name: getattr(trainer, name, None) for name in _TRAINER_SETTINGS},
        }
        self._recorder.open(config, rank=trainer.global_rank, world_size=trainer.world_size)
        self._follow(trainer)

    @harmless
    def _follow(self, trainer: Any) -> None:
        """Wrap the two calls whose outcome no hook is told."""

        def save_checkpoint(checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
            result = save(checkpoint, filepath, *args, **kwargs)
            self._saved(filepath, trainer.global_step)
            return result

        def run_stage() -> Any:
            try:
                return run()
            except BaseException as error:
                self._finish(error)
                raise

        save = self._wrap(trainer.strategy, "save_checkpoint", save_checkpoint)
        # With ddp_spawn and its kin, `on_exception` runs in the parent process only.
        if multiprocessing.parent_process() is not None:
            run = self._wrap(trainer, "_run_stage", run_stage)

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> Any:
        original = getattr(owner, name)
        self._wrapped.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, wrapper)
        return original

    @harmless
    def _saved(self, path: Any, step: int) -> None:
        # The tuner's checkpoints are hidden files, which it removes at once.
        if not os.path.basename(path).startswith("."):
            self._recorder.checkpoint(path, step)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._logged_step, self._epoch = trainer.global_step, trainer.current_epoch
        self._recorder.progress(trainer.global_step)

    @harmless
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        step, every = trainer.global_step, trainer.log_every_n_steps
        self._recorder.progress(step)
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._losses.append((step, loss.detach().reshape(()).clone()))
        if every and step // every > self._logged_step // every:
            self._logged_step = step
            self._log(trainer, trainer.current_epoch)
        elif len(self._losses) >= _MOST_UNCHECKED_LOSSES:
            self._check_losses()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        # A module logs its epoch's values after every callback's `on_train_epoch_end`.
        self._log(trainer, self._epoch)
        self._epoch = trainer.current_epoch

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer, self._epoch)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._log(trainer, trainer.current_epoch)

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer, trainer.current_epoch)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._finish(None)

    @harmless
    def _log(self, trainer: Any, epoch: int) -> None:
        self._check_losses()
        metrics = dict(trainer.logged_metrics)
        fresh = {name: new for name, new in metrics.items() if _is_new(new, self._logged.get(name))}
        self._logged = metrics
        if fresh:
            self._recorder.log({"epoch": epoch} | fresh, trainer.global_step)

    @harmless
    def _check_losses(self) -> None:
        """Look at every loss since the last look, in one transfer from the device."""
        losses, self._losses = self._losses, []
        if losses:
            values = torch.stack([loss for _, loss in losses]).tolist()
            for (step, _), value in zip(losses, values, strict=True):
                self._recorder.watch({"loss": value}, step)

    def _finish(self, error: BaseException | None) -> None:
        if error is not None:
            self._recorder.fail(error)  # First, because a failed device may never answer.
        self._check_losses()
        self._logged = {}
        while self._wrapped:
            owner, name, previous = self._wrapped.pop()
            if previous is None:
                vars(owner).pop(name, None)
            else:
                setattr(owner, name, previous)
        self._recorder.close()


def _is_new(value: Any, previous: Any) -> bool:
    """Lightning keeps each name's last value, and hands out new views of the same memory."""
    if isinstance(value, torch.Tensor) and isinstance(previous, torch.Tensor):
        return not value.data_ptr() or value.data_ptr() != previous.data_ptr()
    return value is not previous

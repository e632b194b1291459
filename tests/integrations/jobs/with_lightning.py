import runpy
import sys

import lightning
import torch
import torch._dynamo  # Every optimizer imports it.
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner

from canonrep.integrations.lightning import ReporterCallback
from tests.integrations.jobs.scenarios import EXAMPLES, run_each, spoil


class Model(lightning.LightningModule):
    def __init__(self, fault=None, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        loss = self.layer(batch).square().mean()
        if self.global_step == 4 and self.global_rank == self.trainer.world_size - 1:
            loss = spoil(loss, self.hparams.fault)
        self.log("train_loss", loss)
        return loss

    def on_train_epoch_end(self):
        self.log("epochs_done", self.current_epoch + 1.0)

    def validation_step(self, batch):
        self.log("val_loss", self.layer(batch).square().mean())

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)


def loader(trainer):
    return torch.utils.data.DataLoader(torch.randn(8 * trainer.num_devices, 2))


def fit(fault=None, callbacks=(), **options):
    checkpoints = ModelCheckpoint("out", "{step}", every_n_train_steps=3, save_top_k=-1)
    trainer = lightning.Trainer(
        max_epochs=1,
        log_every_n_steps=4,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        callbacks=[ReporterCallback("reports"), checkpoints, *callbacks],
        **options,
    )
    trainer.fit(Model(fault), loader(trainer), loader(trainer))
    return trainer


def example():
    runpy.run_path(str(EXAMPLES / "train_lightning.py"))


def fit_then_test():
    trainer = fit()
    assert "save_checkpoint" not in vars(trainer.strategy)
    trainer.test(Model(), loader(trainer))


def nan():
    fit("nan")


def memory():
    fit("memory")


def kill():
    fit("kill")


def sigterm():
    fit("sigterm", [OnExceptionCheckpoint("rescued")])


def tuned():
    trainer = lightning.Trainer(max_epochs=2, callbacks=[ReporterCallback("reports")])
    Tuner(trainer).lr_find(Model(), loader(trainer), num_training=14)


def forked_ranks():
    fit("error", devices=2, strategy="ddp_fork")


if sys.argv[1:] == ["ddp"]:
    fit("memory", devices=2, strategy="ddp")
else:
    run_each(example, fit_then_test, nan, memory, kill, sigterm, tuned, forked_ranks)

import contextlib
import runpy

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from canonrep import Reporter
from canonrep.integrations.transformers import ReporterCallback
from tests.integrations.jobs.scenarios import EXAMPLES, run_each, spoil


class Spoiled(Trainer):
    fault = None

    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        return spoil(loss, self.fault if self.state.global_step == 5 else None)


def build(fault=None, callbacks=None, **options):
    config = GPT2Config(
        vocab_size=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (64, 4))]
    options = {"max_steps": 8, "logging_steps": 2, "save_steps": 4} | options
    args = TrainingArguments("out", use_cpu=True, hub_token="hf_dummy", **options)
    trainer = Spoiled(GPT2LMHeadModel(config), args, train_dataset=data, callbacks=callbacks)
    trainer.fault = fault
    return trainer


def attached(fault=None, **options):
    trainer = build(fault)
    ReporterCallback("reports", **options).attach(trainer)
    return trainer


def example():
    runpy.run_path(str(EXAMPLES / "train_transformers.py"))


def nan():
    attached("nan", config={"data": "v2"}).train()


def memory():
    with contextlib.suppress(RuntimeError):
        attached("memory").train()


def kill():
    attached("kill").train()


def resumed():
    with contextlib.suppress(ValueError):
        attached("error", run="job").train()
    attached(run="job").train(resume_from_checkpoint=True)


def before_any_hook():
    attached().train(resume_from_checkpoint="absent")


def listed():
    build(callbacks=[ReporterCallback("reports")]).train()


def listed_uncaught():
    build("error", [ReporterCallback("reports")]).train()


def listed_caught():
    with contextlib.suppress(ValueError):
        build("error", [ReporterCallback("reports")]).train()


def own_reporter():
    with Reporter("reports") as reporter:
        trainer = build(callbacks=[ReporterCallback(reporter)])
        trainer.train()
        trainer.evaluate(trainer.train_dataset)


run_each(
    example,
    nan,
    memory,
    kill,
    resumed,
    before_any_hook,
    listed,
    listed_uncaught,
    listed_caught,
    own_reporter,
)

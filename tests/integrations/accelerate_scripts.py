"""A loop on Accelerate, whose body is the same with and without Lighthouse."""

import contextlib
import json
import os

import accelerate
import pytest
import torch
from accelerate.tracking import GeneralTracker
from torch.utils.data import DataLoader

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations.accelerate import LighthouseAccelerator
from tests.integrations import scenarios
from tests.integrations.scenarios import count_targets, sequences, token_loss, tokens_and_targets


class Tracker(GeneralTracker):
    name, requires_logging_directory, tracker = "lines", False, None

    def __init__(self, path):
        self.path = path

    def log(self, values, step=None):
        with self.path.open("a") as file:
            file.write(json.dumps([step, values]) + "\n")


class StockLoop:
    def __init__(self, loader):
        self.loader, self.step, self.loss = loader, 0, None

    def epochs(self):
        return range(4)

    def batches(self):
        return self.loader


def prepare(directory, options, batch_size):
    directory.mkdir(exist_ok=True)
    project = accelerate.utils.ProjectConfiguration(str(directory), automatic_checkpoint_naming=True)
    arguments = {"cpu": True, "project_config": project, "log_with": Tracker(directory / "log")}
    if options is None:
        accelerator = accelerate.Accelerator(**arguments)
    else:
        accelerator = LighthouseAccelerator(**arguments, lighthouse=options)
    accelerator.init_trackers("test")
    model = scenarios.tiny_network()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-5)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 24)
    loader = DataLoader(sequences(41), batch_size, collate_fn=tokens_and_targets)
    return accelerator, *accelerator.prepare(model, optimizer, scheduler, loader)


def train(directory, options, stop_at=None, rolling=False):
    """Four epochs of six steps, of which the last has one sample. A job accumulates, and the stock loop does not."""
    if options is not None:
        options = {**options, "global_batch_size": 8}
    accelerator, model, optimizer, scheduler, loader = prepare(directory, options, 8 if options is None else 2)

    def update():
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()

    if options is None:
        job = contextlib.nullcontext(StockLoop(loader))
    else:
        job = accelerator.job(loader, epochs=4, weight=count_targets, update=update if rolling else None)
    with job as loop:
        for epoch in loop.epochs():
            for batch in loop.batches():
                with accelerator.accumulate(model):
                    optimizer.zero_grad()
                    loss = token_loss(model, batch)
                    accelerator.backward(loss)
                    if options is None or not rolling:
                        update()
                if accelerator.sync_gradients:
                    if options is None:
                        loop.step, loop.loss = loop.step + 1, loss.item()
                    accelerator.log({"loss": loop.loss, "epoch": epoch}, step=loop.step)
                    scenarios.after_step(loop.step)
                if loop.step == stop_at:
                    break
            accelerator.save_state()
            if loop.step == stop_at:
                break
    scenarios.report(model, steps=loop.step, rate=scheduler.get_last_lr())


def refusals(directory):
    accelerator, model, *_, loader = prepare(directory, {}, 4)

    def attempt(reason, backward_passes):
        os.environ["LIGHTHOUSE_JOB"] += "-next"
        with pytest.raises(ConfigurationError, match=reason), accelerator.job(loader, epochs=1) as loop:
            for _ in loop.epochs():
                for batch in loop.batches():
                    for _ in range(backward_passes):
                        accelerator.backward(token_loss(model, batch))

    attempt("for every batch", 0)
    attempt("once for each batch", 2)
    attempt("no optimizer has used its gradients", 1)
    with pytest.raises(ConfigurationError, match="prepare"), LighthouseAccelerator(cpu=True).job(loader):
        pass

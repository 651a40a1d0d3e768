"""A loop on Accelerate, whose body is the same with and without Lighthouse."""

import contextlib
import copy
import json
import os

import accelerate
import pytest
import torch
from accelerate.tracking import GeneralTracker
from torch.utils.data import DataLoader

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations.accelerate import LighthouseAccelerator
from tests.harness import journal
from tests.harness.trainer import trap
from tests.integrations import scenarios
from tests.integrations.scenarios import Stream, count_targets, sequences, token_loss, tokens_and_targets


class Tracker(GeneralTracker):
    name, requires_logging_directory, tracker = "lines", False, None

    def __init__(self, path):
        self.path = path

    def log(self, values, step=None):
        with self.path.open("a") as file:
            file.write(json.dumps([step, values]) + "\n")


class StockLoop:
    def __init__(self, loader):
        self.loader, self.step, self.loss, self._losses = loader, 0, None, []

    def epochs(self):
        return range(4)

    def batches(self):
        return self.loader

    def note(self, loss, has_stepped):
        self._losses.append(loss.item())
        if has_stepped:
            self.step, self.loss, self._losses = self.step + 1, sum(self._losses) / len(self._losses), []


class Scale(torch.nn.Module):
    """DDP sends its buffer to the other ranks in a forward pass, which is no write by that pass."""

    def __init__(self):
        super().__init__()
        self.register_buffer("factor", torch.tensor(0.9))

    def forward(self, values):
        return values * self.factor


def prepare(directory, options, batch_size=2, accumulation=4, *, shuffle=True, streams=False, sharded=False, seed=None):
    directory.mkdir(exist_ok=True)
    project = accelerate.utils.ProjectConfiguration(str(directory), automatic_checkpoint_naming=True)
    arguments = {"project_config": project, "log_with": Tracker(directory / "log")}
    arguments |= {"gradient_accumulation_steps": accumulation // scenarios.become_rank()}
    accelerate.PartialState(cpu=True)
    if options is None:
        accelerator = accelerate.Accelerator(**arguments)
    else:
        if sharded:
            arguments["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
            scenarios.offer_fsdp_on_cpu()
        accelerator = LighthouseAccelerator(**arguments, lighthouse=options)
    accelerator.init_trackers("test")
    model = scenarios.tiny_network().append(Scale())
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 24 * accelerator.num_processes)
    data = Stream(sequences(43)) if streams else sequences(43)
    alike = {"collate_fn": tokens_and_targets, "generator": seed and torch.Generator().manual_seed(seed)}
    loader, held_out = (
        DataLoader(data, batch_size, shuffle and not streams, **alike),
        DataLoader(sequences(8), 2, **alike),
    )
    return accelerator, *accelerator.prepare(model, optimizer, scheduler, loader, held_out)


def train(directory, options, stop_at=None, by_token=False, with_update=False, shares=False, **kinds):
    """Four shuffled epochs of six steps, of which the last is short. With `by_token`, stock does not accumulate."""
    if by_token:
        options, kinds = options and {**options, "global_batch_size": 8}, {"accumulation": 1, **kinds}
    accelerator, model, optimizer, scheduler, loader, held_out = prepare(
        directory, options, 8 if by_token and options is None else 2, **kinds
    )

    def update():
        if accelerator.sync_gradients:
            first, *others = model.parameters()
            accelerator.clip_grad_norm_(others, 0.5)
            accelerator.clip_grad_norm_([first], 0.01)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    def held_out_loss(batch):
        journal.write("held out", step=loop.step)
        return accelerator.gather_for_metrics(token_loss(model, batch)[None])

    if options is None:
        job = contextlib.nullcontext(StockLoop(loader))
    else:
        weight = count_targets if by_token else None
        job = accelerator.job(loader, epochs=4, weight=weight, update=update if with_update else None)
    with job as loop:
        for epoch in loop.epochs():
            for batch in loop.batches():
                journal.write("pass", step=loop.step)
                trap("pass", loop.step)
                with accelerator.accumulate(model):
                    loss = token_loss(model, batch)
                    accelerator.backward(loss)
                    if options is None or not with_update:
                        update()
                if options is None:
                    loop.note(loss, accelerator.sync_gradients)
                if accelerator.sync_gradients:
                    accelerator.log({"loss": loop.loss, "epoch": epoch}, step=loop.step)
                    scenarios.after_step(loop.step)
                if loop.step == stop_at:
                    break
            accelerator.save_state()
            with torch.no_grad():
                if shares and options:
                    losses = loop.evaluate(held_out_loss, held_out)
                else:
                    losses = [held_out_loss(batch) for batch in held_out]
            accelerator.log({"held_out": torch.cat(losses).sum().item() / 4}, step=loop.step)
            if loop.step == stop_at:
                break
    scenarios.report(
        accelerator.unwrap_model(model), steps=loop.step, rate=scheduler.get_last_lr(), drawn=torch.rand(())
    )


def distilled(directory, options, each_batch=False, accumulation=2, sharded=False):
    """A step has two batches, so each of two replicas has one pass, which also holds the update."""
    accelerator, model, optimizer, _, loader, _ = prepare(
        directory, options, 8 // accumulation, accumulation, sharded=sharded
    )
    teacher = scenarios.tiny_network().requires_grad_(False)
    accelerator.register_for_checkpointing(teacher)
    with accelerator.job(loader, epochs=4) if options else contextlib.nullcontext(StockLoop(loader)) as loop:
        for _ in loop.epochs():
            for batch in loop.batches():
                with accelerator.accumulate(model):
                    gap = model(batch[0]) - teacher(batch[0])
                    accelerator.backward(token_loss(model, batch) + 100 * gap.square().mean())
                    optimizer.step()
                    optimizer.zero_grad()
                if options and accelerator.sync_gradients:
                    scenarios.after_step(loop.step)
                if each_batch or accelerator.sync_gradients:
                    for own, student in zip(teacher.parameters(), model.parameters(), strict=True):
                        own.data.lerp_(getattr(student, "full_tensor", student.detach)().data, 0.2)
    scenarios.report(torch.nn.ModuleList([accelerator.unwrap_model(model), teacher]))


def annealed(directory, options, each_batch=False):
    accelerator, model, optimizer, _, loader, _ = prepare(directory, options, 4, 2)
    model.heat = 1.0
    with accelerator.job(loader, epochs=4) if options else contextlib.nullcontext(StockLoop(loader)) as loop:
        for _ in loop.epochs():
            model.heat *= 1.5
            for batch in loop.batches():
                with accelerator.accumulate(model):
                    model.heat *= 0.9 if each_batch else 1
                    accelerator.backward(token_loss(model, batch) * model.heat)
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    model.heat *= 0.9
                    scenarios.after_step(loop.step)
    scenarios.report(model, heat=model.heat)


def exporting(directory, options, swaps):
    """It saves its model after each step, and at the end into a folder that cannot be made."""
    accelerator, model, optimizer, _, loader, _ = prepare(directory, options)
    with accelerator.job(loader, steps=4) as loop:
        for _ in loop.epochs():
            for batch in loop.batches():
                accelerator.backward(token_loss(model, batch))
                optimizer.step()
                if accelerator.sync_gradients:
                    scenarios.after_step(loop.step)
                    torch.save(model.state_dict(), directory / f"at-{loop.step}.pt")
                    model[0].weight.data.mul_(2 if swaps else 1)  # As for a moving average that takes its place.
                    accelerator.save_model(model, directory / f"step-{loop.step}")
                    model[0].weight.data.div_(2 if swaps else 1)
    accelerator.save_model(model, directory / "step-4/model.safetensors/final")


def refusals(directory):
    accelerator, model, optimizer, _, loader, _ = prepare(directory, {"checkpoint_dir": None})
    model[0].teacher = copy.deepcopy(model[0].weight).requires_grad_(False)

    def attempt(reason, backward_passes=1, then=lambda: None):
        os.environ["LIGHTHOUSE_JOB"] += "-next"
        with pytest.raises(ConfigurationError, match=reason), accelerator.job(loader, epochs=1) as loop:
            for _ in loop.epochs():
                for batch in loop.batches():
                    for _ in range(backward_passes):
                        accelerator.backward(token_loss(model, batch))
                    then()

    attempt("for every batch", 0)
    attempt("once for each batch", 2)
    attempt("no optimizer has used its gradients")
    attempt("changes model 0.0.teacher", then=lambda: (optimizer.step(), model[0].teacher.data.mul_(0.9)))
    accelerator._schedulers.clear()
    attempt("its scheduler would start again")
    with pytest.raises(ConfigurationError, match="prepare"), LighthouseAccelerator(cpu=True).job(loader):
        pass

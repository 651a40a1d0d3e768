"""Loops on Accelerate that keep state in their own variables, as people write them."""

import argparse
import contextlib
import copy
import dataclasses
import math
import os
import re
import runpy
import weakref
from pathlib import Path

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers.modeling_outputs import CausalLMOutput

from lighthouse_client import ConfigurationError
from tests.harness.trainer import trap
from tests.integrations import scenarios
from tests.integrations.accelerate_scripts import StockLoop, prepare
from tests.integrations.idiom_scripts import Meter
from tests.integrations.scenarios import token_loss


def job_of(accelerator, loader, options):
    return accelerator.job(loader, epochs=4) if options else contextlib.nullcontext(StockLoop(loader))


def in_one_function(directory, options):
    accelerator, model, optimizer, scheduler, loader, _ = prepare(directory, options)
    args = argparse.Namespace(heat=1.0, process=os.getpid())
    average, completed, best, history = copy.deepcopy(accelerator.unwrap_model(model)), 0, 0.0, []
    bar, mean = tqdm(total=24), torchmetrics.MeanMetric()
    with job_of(accelerator, loader, options) as loop:
        process = os.getpid()
        for epoch in loop.epochs():
            total, this_process = 0, os.getpid()
            seen = []
            for _step, batch in enumerate(tqdm(loop.batches())):
                trap("pass", completed)
                with accelerator.accumulate(model):
                    outputs = CausalLMOutput(token_loss(model, batch), torch.zeros(2_000_000))
                    loss = outputs.loss * args.heat / (1 + completed + epoch + len(seen))
                    group, is_high = optimizer.param_groups[0], loss.item() > 1
                    pid = os.getpid()
                    large = (loss, torch.zeros(len(batch[0][0]), 1_000_000))
                    accelerator.backward(loss)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                bar.set_postfix(loss=loss.item())
                if accelerator.sync_gradients:
                    completed, total, group["eps"] = completed + 1, total + outputs.loss.item(), group["eps"] * 1.1
                    args.heat *= 0.99
                    seen.append([batch[0].shape[1], large[0].item(), large[1].size(0), is_high])
                    mean.update(loss.detach())
                    assert pid == this_process == os.getpid()
                    for own, weight in zip(average.parameters(), model.parameters(), strict=True):
                        own.data.lerp_(weight.data, 0.1)
                    bar.update()
                    accelerator.log({"loss": loss.item(), "total": total}, step=completed)
                    scenarios.after_step(completed)
            history.append([epoch, total, seen, loss.item(), mean.compute()])
            best = max(best, total)
            assert args.process == process == os.getpid()
    scenarios.report(torch.nn.ModuleList([accelerator.unwrap_model(model), average]), kept=[best, history])


class Learner:
    def __init__(self, directory, options):
        self.accelerator, self.model, self.optimizer, _, self.loader, _ = prepare(directory, options)
        self.options, self.steps, self.history, self.process = options, 0, [], os.getpid()

    def learn(self, tokens, targets):
        logits = self.model(tokens)
        self.loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets) / (1 + self.steps)
        self.accelerator.backward(self.loss)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.loss.item(), (logits.argmax(-1) == targets).sum().item()

    def run_epoch(self, loop, losses):
        meter, right, first = Meter(), 0, self.steps
        process = os.getpid()
        for tokens, targets in loop.batches():
            trap("pass", self.steps)
            with self.accelerator.accumulate(self.model):
                loss, hits = self.learn(tokens, targets)
            if self.accelerator.sync_gradients:
                self.steps, right = self.steps + 1, right + hits
                meter.add(loss)
                losses.append(loss)
                self.accelerator.log({"total": meter.total, "right": right}, step=self.steps)
                scenarios.after_step(self.steps)
        assert self.process == process == os.getpid()
        return meter.total / (self.steps - first), right

    def fit(self):
        with job_of(self.accelerator, self.loader, self.options) as loop:
            for _ in loop.epochs():
                losses = []
                self.history.append([self.run_epoch(loop, losses), losses])


def in_methods(directory, options):
    (learner := Learner(directory, options)).fit()
    scenarios.report(learner.accelerator.unwrap_model(learner.model), kept=learner.history)


def in_a_module(directory, options):
    runpy.run_path(str(Path(__file__).with_name("loop_in_a_module.py")), {"directory": directory, "options": options})


REFUSED = {
    "total": "changes the variable total further",
    "list": "changes the variable losses further",
    "handler": "changes the variable skipped further",
    "enumerate": "gets `number` beside each batch",
    "clipping": "clips, scales or drops the gradients",
    "zip": "gets `other` beside each batch",
    "metric": "changes the variable mean.",
    "logits": "reads the variable logits after backward()",
}


def refused(directory, options, kind):
    accelerator, model, optimizer, _, loader, _ = prepare(directory, options, 4, 2)
    losses, skipped, mean = [], 0, torchmetrics.MeanMetric()
    with pytest.raises(ConfigurationError, match=re.escape(REFUSED[kind])), accelerator.job(loader, epochs=1) as loop:
        for _ in loop.epochs():
            total = 0
            if kind == "zip":
                for batch, other in zip(loop.batches(), loader, strict=False):
                    batch = [each.clone() for each in batch]
                    accelerator.backward(token_loss(model, batch) + token_loss(model, other))
            if kind == "enumerate":
                for number, batch in enumerate(loop.batches()):
                    batch = [each.clone() for each in batch]
                    accelerator.backward(token_loss(model, batch) / (1 + number))
            for batch in loop.batches():
                loss, logits = token_loss(model, batch), torch.zeros(2_000_000)
                accelerator.backward(loss)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0 if kind == "clipping" else math.inf)
                optimizer.step()
                if accelerator.sync_gradients:
                    scenarios.after_step(loop.step)
                    assert kind != "logits" or logits.sum() == 0
                total += loss.item() if kind == "total" else 0
                losses += [loss.item()] if kind == "list" else []
                if kind == "metric":
                    mean.update(loss.detach())
                try:
                    1 / (kind != "handler")
                except ZeroDivisionError:
                    skipped += 1


def frugal(directory, options):
    """No tensor outlives the variable that has held it."""
    accelerator, model, optimizer, _, loader, _ = prepare(directory, options)
    completed = 0
    with accelerator.job(loader, epochs=1) as loop:
        for _ in loop.epochs():
            for batch in loop.batches():
                logits = model(batch[0]).detach()
                accelerator.backward(token_loss(model, batch))
                optimizer.step()
                completed += accelerator.sync_gradients
                alive, logits = weakref.ref(logits), None
                assert alive() is None


@dataclasses.dataclass
class Record:
    epoch: int
    scores: list


def keeping_the_best(directory, options, kind=None):
    """Only the main process keeps books. No later epoch beats the first."""
    accelerator, model, optimizer, _, loader, _ = prepare(directory, options)
    completed, best, history, has_saved, record, weights = 0, None, [], False, None, None
    average = copy.deepcopy(model)
    with job_of(accelerator, loader, options) as loop:
        for epoch in loop.epochs():
            for batch in loop.batches():
                with accelerator.accumulate(model):
                    accelerator.backward(token_loss(model, batch))
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    scenarios.after_step(completed := completed + 1)
            if accelerator.is_main_process:
                history += [score := 1 / (1 + epoch), has_saved]
                if best is None or score > best:
                    best, has_saved, record = score, True, Record(epoch, [score])
                    weights = copy.deepcopy(model.state_dict()) | {"more": torch.zeros(20_000)}
                    accelerator.save({"epoch": epoch}, directory / f"best-{epoch}")
            if kind == "average" and accelerator.is_main_process:
                for own, weight in zip(average.parameters(), model.parameters(), strict=True):
                    own.data.lerp_(weight.data, 0.1)
    if kind == "weights":
        torch.save(weights, directory / "best")
    scenarios.report(model, kept=[best, history, vars(record)])


def keeping_a_history(directory, options):
    """It outgrows what a commit can carry. Every replica moves the average."""
    accelerator, model, optimizer, _, loader, _ = prepare(directory, options)
    completed, history, average = 0, [], copy.deepcopy(model)
    with job_of(accelerator, loader, options) as loop:
        for _ in loop.epochs():
            for batch in loop.batches():
                with accelerator.accumulate(model):
                    accelerator.backward(token_loss(model, batch))
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    scenarios.after_step(completed := completed + 1)
                    for own, weight in zip(average.parameters(), model.parameters(), strict=True):
                        own.data.lerp_(weight.data, 0.1)
                    if accelerator.is_main_process:
                        history.append(str(completed) * 20_000)
    scenarios.report(average, kept=history)


def resetting_on_main(directory, options, every, heats=False):
    """All add up, and the main process alone reads and resets. Asking for it leaves the evaluation's draws counted."""
    accelerator, model, optimizer, _, loader, held_out = prepare(directory, options)
    completed, running, means, mean, heat = 0, [], [], torchmetrics.MeanMetric(), 1.0
    counts = torch.zeros(3)

    @accelerator.on_main_process
    def note(line):
        means.append(line)

    with job_of(accelerator, loader, options) as loop:
        for _ in loop.epochs():
            for batch in loop.batches():
                with accelerator.accumulate(model):
                    accelerator.backward(loss := token_loss(model, batch) * heat)
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    scenarios.after_step(completed := completed + 1)
                    running.append(loss.item())
                    mean.update(loss.detach())
                    if accelerator.is_main_process and completed % every == 0:
                        counts[0] += 1
                        heat *= 0.5 if heats else 1
                        note([completed, sum(running), mean.compute()])
                        running.clear()
                        mean.reset()
            for _ in tqdm(held_out, disable=not accelerator.is_main_process):
                pass
    scenarios.report(model, kept=means, count=counts[0])


def process_id():
    """As a script's own clock."""
    return os.getpid()


def score_and_process(score):
    return score, os.getpid()


def asking_through_functions(directory, options):
    accelerator, model, optimizer, _, loader, _ = prepare(directory, options)
    completed, settings = 0, locals()
    with job_of(accelerator, loader, options) as loop:
        for _ in loop.epochs():
            process = process_id()
            for batch in loop.batches():
                with accelerator.accumulate(model):
                    accelerator.backward(token_loss(model, batch))
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    completed, _ = score_and_process(completed + 1)
                    scenarios.after_step(completed)
                    assert process == os.getpid()
    scenarios.report(model, kept=[completed, settings["directory"] == directory])


def saving_on_the_main_process(directory, options):
    accelerator, model, optimizer, _, data, _ = prepare(directory, options)
    accelerator.project_configuration.automatic_checkpoint_naming = False
    completed = 0
    with job_of(accelerator, data, options) as loop:
        for epoch in loop.epochs():
            for batch in loop.batches():
                with accelerator.accumulate(model):
                    accelerator.backward(token_loss(model, batch))
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    scenarios.after_step(completed := completed + 1)
            if accelerator.is_main_process:
                accelerator.save_state(directory / f"epoch-{epoch}")
    scenarios.report(model)


def sampling_the_held_out(directory, options, at_the_top=False):
    """Each evaluation is of one random batch. With `at_the_top`, reading them moves the training data's order."""
    accelerator, model, optimizer, _, data, _ = prepare(directory, options)
    generator = None if at_the_top else torch.Generator().manual_seed(5)
    rows = scenarios.sequences(30, 1)
    held_out = DataLoader(rows, 4, not at_the_top, collate_fn=data.collate_fn, generator=generator)
    held_out, completed, scores = accelerator.prepare(held_out), 0, []
    with job_of(accelerator, data, options) as loop:
        for _ in loop.epochs():
            if at_the_top:
                list(held_out)
            for batch in loop.batches():
                with accelerator.accumulate(model):
                    accelerator.backward(token_loss(model, batch))
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    scenarios.after_step(completed := completed + 1)
            scores.append(token_loss(model, list(held_out)[2]).item())
    scenarios.report(model, scores=scores)


def saving_before_training(directory, options):
    """As PyTorch's tutorial on transfer learning does. The weights after step 2 stay the best."""
    accelerator, model, optimizer, _, data, _ = prepare(directory, options)
    save = torch.save  # As an import at this point would keep it.
    save(model.state_dict(), directory / "best.pt")
    completed = 0
    with job_of(accelerator, data, options) as loop:
        for _ in loop.epochs():
            for batch in loop.batches():
                with accelerator.accumulate(model):
                    accelerator.backward(token_loss(model, batch))
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    scenarios.after_step(completed := completed + 1)
                    if completed == 2 and accelerator.is_main_process:
                        save(model.state_dict(), directory / "best.pt")
    model.load_state_dict(torch.load(directory / "best.pt"))
    scenarios.report(model)


def reweighing_at_the_top(directory, options):
    accelerator, model, optimizer, _, data, _ = prepare(directory, options)
    sampler = torch.utils.data.WeightedRandomSampler(torch.ones(43), 43)
    data = accelerator.prepare(DataLoader(scenarios.sequences(43), 2, sampler=sampler, collate_fn=data.collate_fn))
    completed = 0
    with job_of(accelerator, data, options) as loop:
        for epoch in loop.epochs():
            sampler.weights = torch.linspace(0.1, 1, 43).double() ** (epoch + 1)
            for batch in loop.batches():
                with accelerator.accumulate(model):
                    accelerator.backward(token_loss(model, batch))
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    scenarios.after_step(completed := completed + 1)
    scenarios.report(model)

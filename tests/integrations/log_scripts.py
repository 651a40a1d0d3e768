"""Scripts that keep logs of their own, in the ways that people write them. Each line is the same in any process."""

import atexit
import csv
import logging
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import lightning
import numpy as np
import pandas as pd
import pyarrow.csv
import torch
import transformers

from tests.harness.trainer import trap
from tests.integrations import scenarios, trainer_scripts
from tests.integrations.accelerate_scripts import prepare
from tests.integrations.lightning_scripts import Module, fit, loader
from tests.integrations.loop_scripts import job_of
from tests.integrations.scenarios import sequences, token_loss
from tests.support.waiting import wait_until


def add(path, line, mode="a"):
    with open(path, mode) as file:
        print(line, file=file)


def add_row(path, **row):
    pd.DataFrame([row]).to_csv(path, mode="a", header=not path.exists(), index=False)


class Logs(lightning.Callback):
    def __init__(self, directory):
        self.directory = directory
        self.held = open(directory / "held.txt", "w")  # noqa: SIM115
        self.table = csv.writer(self.held)
        self.table.writerow(["step"])
        self.status = open(directory / "status.txt", "w")  # noqa: SIM115

    def on_fit_start(self, trainer, module):
        if trainer.is_global_zero:
            add(self.directory / "header.txt", "step", "w")
            add(self.directory / "begun.txt", "training begins")
            add(self.directory / "mixed.txt", "step", "w")

    def on_train_epoch_start(self, trainer, module):
        add(self.directory / "epochs.txt", f"epoch {trainer.current_epoch} begins")

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        add(self.directory / "batches.txt", f"{batch_idx} begins")

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        add(self.directory / "batches.txt", f"{batch_idx} ends")

    def on_before_optimizer_step(self, trainer, module, optimizer):
        step = trainer.global_step
        if trainer.is_global_zero:
            for name in ("header.txt", "removed.txt", "mixed.txt"):
                add(self.directory / name, step)
            if step % 5 == 4:
                os.replace(self.directory / "rotated.txt", self.directory / "older.txt")
            add(self.directory / "rotated.txt", step)
            self.use_scratch(step)
            self.status.seek(0)
            print(f"step {step:3}", file=self.status, flush=True)
        if trainer.global_rank == 0:
            add(self.directory / "mixed.txt", "by rank")
            add_row(self.directory / "frame.txt", step=step)
            self.table.writerow([step])
        with open(self.directory / "counted.txt", "a+") as file:
            file.write("" if file.tell() else "step\n")
            file.write(f"{step}\n")
            file.seek(0)
            assert f"{step}\n" in file.readlines()
        add(self.directory / "numbers.txt", step)
        assert step in np.loadtxt(self.directory / "numbers.txt")
        add(self.directory / "piped.txt", step)
        subprocess.run(["grep", "-qx", str(step), self.directory / "piped.txt"], check=True)

    def use_scratch(self, step):
        (folder := self.directory / "scratch").mkdir(exist_ok=True)
        add(folder / "part", step)
        assert (folder / "part").read_text() == f"{step}\n"
        shutil.rmtree(folder) if step % 2 else subprocess.run(["rm", folder / "part"], check=True)

    def on_validation_epoch_end(self, trainer, module):
        add(self.directory / "epochs.txt", f"validated after step {trainer.global_step}")

    def on_fit_end(self, trainer, module):
        self.held.close()
        self.status.close()


def under_lightning(directory, options):
    directory.mkdir(exist_ok=True)
    (directory / "removed.txt").unlink(missing_ok=True)
    add(directory / "removed.txt", "step", "w")
    data = loader(sequences(48), 2)
    trainer = fit(directory, options, Module(), data, [Logs(directory)], max_epochs=2, accumulate_grad_batches=4)
    add_row(directory / "results.txt", steps=trainer.global_step)
    add_row(directory / "results.txt", steps=0)


class Saving(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.path, self.is_main = os.path.join(args.output_dir, "steps.txt"), state.is_world_process_zero
        if args.should_save:
            add(self.path, "step", "w")

    def on_step_end(self, args, state, control, **kwargs):
        if args.should_save:
            add(self.path, state.global_step)
        if self.is_main and args.process_index == 0:
            add(self.path, "done")

    def on_train_end(self, args, state, control, **kwargs):
        add(self.path, "the end")


def under_trainer(directory, options):
    args = trainer_scripts.arguments(directory, max_steps=12, save_strategy="no")
    parts = {"train_dataset": trainer_scripts.samples(48), "data_collator": trainer_scripts.collate}
    trainer_scripts.train(options, trainer_scripts.tiny_model(), args, callbacks=[Saving], **parts)


def under_accelerate(directory, options, *, in_pass=False):
    accelerator, model, optimizer, _, data, _ = prepare(directory, options)
    directory.mkdir(exist_ok=True)
    completed, is_main = 0, accelerator.is_main_process
    with (directory / "held.txt").open("w") as held, job_of(accelerator, data, options) as loop:
        print("step", file=held)
        for epoch in loop.epochs():
            for batch in loop.batches():
                with accelerator.accumulate(model):
                    if in_pass:
                        print("a batch", file=held)
                    accelerator.backward(token_loss(model, batch))
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    scenarios.after_step(completed := completed + 1)
                    if accelerator.process_index == 0:
                        print(completed, file=held)
            if is_main:
                add_row(directory / "epochs.txt", epoch=epoch)
                assert pd.read_csv(directory / "epochs.txt").epoch.tolist()[-1] == epoch
    scenarios.report(model)


def write_in_parts(directory, name):
    """Without asking for the main process."""
    for number in range(5):
        pd.DataFrame([number]).to_csv(directory / f"{name} parts.txt", mode="a" if number else "w", header=not number)
    (directory / f"{name} removed.txt").unlink(missing_ok=True)
    for number in range(5):
        add(directory / f"{name} removed.txt", number)


class Rewriting(lightning.Callback):
    """With `in_turn`, the other replica comes only when the main process is through."""

    def __init__(self, directory, in_turn):
        self.directory, self.in_turn = directory, in_turn

    def on_train_epoch_end(self, trainer, module):
        self.write(trainer, f"epoch {trainer.current_epoch}")

    def write(self, trainer, name):
        moved = self.directory / f"{name} moved.txt"
        if self.in_turn and not trainer.is_global_zero:
            wait_until(moved.exists)
        write_in_parts(self.directory, name)
        if self.in_turn:
            for number in range(5):
                add(self.directory / "unfinished", number)
            os.replace(self.directory / "unfinished", moved)


def rewriting(directory, options, in_turn):
    directory.mkdir(exist_ok=True)
    callback, data = Rewriting(directory, in_turn), loader(sequences(16), 2)
    callback.write(fit(directory, options, Module(), data, [callback], max_epochs=3, accumulate_grad_batches=4), "end")


class Sending(lightning.Callback):
    def __init__(self, directory):
        self.directory = directory

    def on_before_optimizer_step(self, trainer, module, optimizer):
        step = trainer.global_step
        if trainer.is_global_zero:
            add(self.directory / "queue", step)
            if step % 3 == 2:
                subprocess.Popen(["mv", self.directory / "queue", self.directory / f"{step}.txt"]).wait()
        with open(self.directory / "records", "ab") as file:
            pickle.dump(step, file)


def sending(directory, options):
    directory.mkdir(exist_ok=True)
    data = loader(sequences(72), 2)
    fit(directory, options, Module(), data, [Sending(directory)], max_epochs=1, accumulate_grad_batches=4)


class Own(lightning.Callback):
    def __init__(self, directory):
        self.directory = directory

    def on_before_optimizer_step(self, trainer, module, optimizer):
        path = self.directory / f"process {os.getpid()}"
        add(path, trainer.global_step)
        assert os.path.getsize(path) > 0
        logging.getLogger("script").warning("step %d", trainer.global_step)
        if not trainer.is_global_zero and trainer.global_step == 1:
            add(self.directory / "events", "a slow disk")
        if trainer.is_global_zero and trainer.global_step in (0, 1):
            add(self.directory / "events", "all is well")


class Noting(torch.utils.data.Dataset):
    def __init__(self, path):
        self.path, self.rows = path, sequences(96)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        add(self.path, index)
        return self.rows[index]


def with_lines_of_its_own(directory, options):
    directory.mkdir(exist_ok=True)
    logging.getLogger("script").addHandler(logging.FileHandler(directory / "messages", "w"))
    data = loader(Noting(directory / "samples"), 2)
    fit(directory, options, Module(), data, [Own(directory)], max_epochs=1, accumulate_grad_batches=4)
    assert pickle.loads(pickle.dumps(open)) is open


class Tee:
    def __init__(self, path):
        self.file, self.terminal = open(path, "w"), sys.stdout  # noqa: SIM115

    def write(self, text):
        self.file.write(text)
        return self.terminal.write(text)

    def flush(self):
        self.file.flush()


class Printing(lightning.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        print(f"step {trainer.global_step}")


def with_early_files(directory, options):
    directory.mkdir(exist_ok=True)
    add(directory / "started", "the script starts")
    sys.stdout = Tee(directory / "printed")
    train_with(directory, options, Printing())
    sys.stdout.flush()


def train_with(directory, options, callback, rows=96):
    fit(directory, options, Module(), loader(sequences(rows), 2), [callback], max_epochs=1, accumulate_grad_batches=4)


def predicting(directory, options):
    directory.mkdir(exist_ok=True)
    train_with(directory, options, lightning.Callback(), 32)
    with open(directory / "predictions.txt", "a") as predictions, open(directory / "done.txt", "a+") as done:
        done.seek(0)
        numbers = done.read().split()
        for number in range(10):
            print(number, end=" ", file=predictions, flush=True)
            if number == 4:
                trap("halfway", None)
            print("is predicted", file=predictions)
            if str(number) not in numbers:
                add(directory / "done.txt", number)


class InTwoParts(lightning.Callback):
    def __init__(self, directory):
        self.directory, self.kept = directory, open(directory / "kept.txt", "a+")  # noqa: SIM115
        self.kept.seek(0)
        next(csv.reader(self.kept), None)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        with open(self.directory / "block.txt", "a") as block:
            print(trainer.global_step, "trained", file=self.kept)
            print(trainer.global_step, "first\nhalf", end="", file=block, flush=True)
            trap("between", trainer.global_step)
            print(trainer.global_step, "evaluated", file=self.kept)
            print(" a line", file=block)

    def on_fit_end(self, trainer, module):
        self.kept.close()


def in_two_parts(directory, options):
    directory.mkdir(exist_ok=True)
    train_with(directory, options, InTwoParts(directory), 64)
    atexit._run_exitfuncs()  # A script would, and the tests' processes do not.


class Changing(lightning.Callback):
    def __init__(self, directory):
        self.directory = directory

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.is_global_zero:
            add(self.directory / "timed", f"{trainer.global_step} {os.getpid()}")
            add(self.directory / "moved", trainer.global_step)
            if trainer.global_step == 5:
                os.replace(self.directory / "moved", self.directory / "older")


def with_changing_lines(directory, options):
    directory.mkdir(exist_ok=True)
    train_with(directory, options, Changing(directory))


class Overtaking(lightning.Callback):
    """The main process has a line more, and comes to the files only when the other replica is through with them."""

    def __init__(self, directory, is_alone):
        self.directory, self.is_alone, self.kept = directory, is_alone, open(directory / "kept.txt", "a")  # noqa: SIM115
        add(directory / "there.txt", "step", "w")

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.write(trainer, self.directory.with_name(f"through {trainer.global_step}"), "there.txt", "new", "after")

    def write(self, trainer, mark, *names):
        if trainer.is_global_zero:
            wait_until(lambda: self.is_alone or mark.exists())
            print("the main process", file=self.kept)
        print(trainer.global_step, file=self.kept, flush=True)
        for name in names:
            if trainer.is_global_zero and name != "after":
                add(self.directory / name, "the main process")
            add(self.directory / name, trainer.global_step)
        mark.touch()


def overtaking(directory, options):
    directory.mkdir(exist_ok=True)
    callback, data = Overtaking(directory, options is None), loader(sequences(32), 2)
    trainer = fit(directory, options, Module(), data, [callback], max_epochs=1, accumulate_grad_batches=4)
    if trainer.is_global_zero:
        wait_until(lambda: options is None or directory.with_name("exited").exists())
    with open(directory / "after", "a") as file:
        file.write("the main process\n" * trainer.is_global_zero + "the end\n")
    atexit._run_exitfuncs()
    directory.with_name("exited").touch()


class Elsewhere(lightning.Callback):
    def __init__(self, directory):
        self.directory, self.kept = directory, open(directory / "kept by a thread", "w")  # noqa: SIM115

    def on_before_optimizer_step(self, trainer, module, optimizer):
        with ThreadPoolExecutor() as pool:
            pool.submit(add, self.directory / "by a thread", trainer.global_step).result()
            pool.submit(print, trainer.global_step, file=self.kept, flush=True).result()
        add(self.directory / "arrow", trainer.global_step)
        if trainer.is_global_zero:
            pyarrow.csv.read_csv(self.directory / "arrow")


def from_elsewhere(directory, options):
    directory.mkdir(exist_ok=True)
    kept = open(directory / "kept by a collator", "w")  # noqa: SIM115

    def collate(rows):
        print(len(rows), file=kept, flush=True)
        return scenarios.tokens_and_targets(rows)

    class Using(Elsewhere):
        def on_fit_end(self, trainer, module):
            kept.close()

    data = torch.utils.data.DataLoader(sequences(32), 2, collate_fn=collate)
    fit(directory, options, Module(), data, [Using(directory)], max_epochs=1, accumulate_grad_batches=4)


def from_workers(directory, options):
    directory.mkdir(exist_ok=True)
    data = torch.utils.data.DataLoader(Noting(directory / "samples"), 8, num_workers=1)
    data.collate_fn = scenarios.tokens_and_targets
    fit(directory, options, Module(), data, max_epochs=1, accumulate_grad_batches=4)

"""Scripts for Hugging Face's Trainer. They differ from stock ones only in the trainer's class."""

import dataclasses
import math
import os
import resource
import signal
from pathlib import Path
from unittest.mock import patch

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations.transformers import LighthouseMixin, LighthouseTrainer
from lighthouse_client.training import DiLoCo
from tests.harness import journal
from tests.harness.trainer import trap
from tests.integrations.scenarios import (
    VOCABULARY,
    Stream,
    after_step,
    become_rank,
    offer_fsdp_on_cpu,
    padded,
    report,
    sequences,
)


class Watch(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        journal.write("step_begin", step=state.global_step)

    def on_substep_end(self, args, state, control, **kwargs):
        journal.write("substep", step=state.global_step)
        trap("substep", state.global_step)

    def on_step_end(self, args, state, control, **kwargs):
        after_step(state.global_step)

    def on_epoch_end(self, args, state, control, **kwargs):
        journal.write("epoch_end", step=state.global_step)


class Reporter(transformers.PrinterCallback):
    """Like the callbacks of `report_to`, it must be told that training begins before it can log."""

    def on_train_begin(self, args, state, control, **kwargs):
        self.kind = "logged" if state.is_world_process_zero else None

    def on_log(self, args, state, control, logs=None, **kwargs):
        if "loss" in logs:
            journal.write(self.kind, step=state.global_step)


def tiny_model():
    transformers.set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes))


def samples(count, seed=0):
    return [{"input_ids": each} for each in sequences(count, seed)]


def collate(batch):
    rows = [each["input_ids"] for each in batch]
    return {"input_ids": padded(rows), "attention_mask": padded(rows) > 0, "labels": padded(rows, -100)}


def arguments(directory, kind=transformers.TrainingArguments, **changes):
    usual = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-3,
        "adam_epsilon": 1e-5,  # Or Adam makes a full step of the rounding error in a gradient that is near 0.
        "max_grad_norm": 0.5,
        "logging_steps": 2,
        "use_cpu": True,
    }
    return kind(str(directory), **{**usual, **changes})


def train(options, model, args, kinds=(transformers.Trainer, LighthouseTrainer), resume=None, callbacks=(), **parts):
    parts |= {"model": model, "args": args, "callbacks": [Watch, Reporter, *callbacks]}
    trainer = kinds[0](**parts) if options is None else kinds[1](**parts, lighthouse=options)
    output = trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    journal.write("ended", writer=trainer.is_world_process_zero())
    report_of(trainer.model, trainer.state, steps=output.global_step)


def report_of(model, state, **more):
    """Numbers that may be large are taken relative to their size."""
    logs = [
        {name: math.asinh(value) for name, value in entry.items() if not name.endswith(("runtime", "second", "time"))}
        for entry in state.log_history
    ]
    best = state.best_model_checkpoint and Path(state.best_model_checkpoint).name
    journal.write("speed", **{name: state.log_history[-1][f"train_{name}"] for name in ("runtime", "steps_per_second")})
    report(model, logs=logs, best=best, **more)


def compute_metrics(prediction):
    counted = prediction.label_ids != -100
    return {"hits": (prediction.predictions == prediction.label_ids)[counted].mean(), "labels": counted.sum()}


def best_guesses(logits, labels):
    journal.write("predicted")
    trap("predict", None)
    return logits.argmax(-1)


def indexed(directory, options, resume=None):
    """Four epochs of six steps, of which the last is short."""
    schedule = {"num_train_epochs": 4, "lr_scheduler_type": "cosine", "warmup_steps": 3}
    books = {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 4, "eval_on_start": resume is None}
    books |= {"load_best_model_at_end": True, "include_num_input_tokens_seen": "non_padding"}
    data = {"train_dataset": samples(43), "eval_dataset": samples(43)[:27], "data_collator": collate}
    data |= {"compute_metrics": compute_metrics, "preprocess_logits_for_metrics": best_guesses}
    train(options, tiny_model(), arguments(directory, **schedule, **books), resume=resume, **data)


def streamed_lora(directory, options):
    """It stops early, after a plateau has lowered the rate."""
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(r=2, target_modules=["up_proj"], task_type="CAUSAL_LM"))
    plateau = {"patience": 1, "threshold": 0.5}
    schedule = {"max_steps": 100, "lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": plateau}
    books = {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 2}
    args = arguments(directory, **schedule, **books, metric_for_best_model="loss")
    stream = datasets.Dataset.from_list(samples(24)).to_iterable_dataset(num_shards=3)
    data = {"train_dataset": stream, "eval_dataset": Stream(samples(24)[:19]), "data_collator": collate}
    stopping = transformers.EarlyStoppingCallback(early_stopping_patience=4, early_stopping_threshold=1.0)
    train(options, model, args, callbacks=[stopping], **data)


@dataclasses.dataclass
class NamedArguments(transformers.TrainingArguments):
    exp_name: str = dataclasses.field(default_factory=lambda: f"run-{os.getpid()}")


def resuming(directory, options):
    """It resumes if there is a checkpoint, and each process gives the experiment another name."""
    args, resume = arguments(directory, NamedArguments, max_steps=6, save_steps=2), any(directory.glob("checkpoint-*"))
    train(options, tiny_model(), args, resume=resume, train_dataset=samples(43), data_collator=collate)


def best_adapter(directory, options, alpha=8):
    """It resumes if there is a checkpoint, lowers its rate on a plateau, stops early, and loads the best weights."""
    adapter = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["up_proj"], task_type="CAUSAL_LM")
    plateau = {"patience": 0, "threshold": 0.5, "factor": 0.5}
    schedule = {"learning_rate": 0.05, "lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": plateau}
    books = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 2}
    args = arguments(directory, max_steps=40, **schedule, **books, load_best_model_at_end=True)
    data = {"train_dataset": samples(43), "eval_dataset": samples(12, 1), "data_collator": collate}
    stopping = transformers.EarlyStoppingCallback(early_stopping_patience=5, early_stopping_threshold=1.0)
    model, resume = peft.get_peft_model(tiny_model(), adapter), any(directory.glob("checkpoint-*"))
    train(options, model, args, resume=resume, callbacks=[stopping], **data)


def scaled(directory, options):
    """Two steps overflow. Accelerate makes a scaler only on an accelerator, so the script gives it one."""

    class Overflows(LighthouseTrainer if options else transformers.Trainer):
        def compute_loss(self, *arguments, **keywords):
            return super().compute_loss(*arguments, **keywords) * (1e36 if self.state.global_step in (1, 7) else 1)

    parts = (tiny_model(), arguments(directory, max_steps=12, save_steps=4, optim="adamw_torch"), collate, samples(43))
    trainer = Overflows(*parts, callbacks=[Watch], **({"lighthouse": options} if options else {}))
    trainer.accelerator.scaler = scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    trainer.accelerator.native_amp, trainer.accelerator.state._mixed_precision = True, "fp16"
    with patch("accelerate.accelerator.get_mixed_precision_context_manager") as autocast:
        autocast.return_value = torch.autocast("cpu", enabled=False)  # To compare without rounding.
        trainer.train()
    report(trainer.model, scaler=scaler.state_dict(), updates=trainer.lr_scheduler.last_epoch)


class FaultTolerantSFTTrainer(LighthouseMixin, trl.SFTTrainer):
    pass


def tiny_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")


def supervised(directory, options):
    books = {"save_steps": 7, "eval_strategy": "steps", "eval_steps": 5}
    args = arguments(directory, trl.SFTConfig, max_steps=14, bf16=False, dataloader_num_workers=1, **books)
    data = {name: datasets.Dataset.from_list(samples(size)) for name, size in {"train": 43, "eval": 19}.items()}
    parts = {"train_dataset": data["train"], "eval_dataset": data["eval"], "processing_class": tiny_tokenizer()}
    train(options, tiny_model(), args, kinds=(trl.SFTTrainer, FaultTolerantSFTTrainer), **parts)


class WithPenalty:
    """Only a part of its loss is a mean over the step's tokens, as with a mixture's balancing loss."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss

    def training_step(self, model, inputs, num_items_in_batch):
        journal.write("pass", step=self.state.global_step, rows=len(inputs["input_ids"]))
        return super().training_step(model, inputs, num_items_in_batch)


def penalized(directory, options, ranks=None):
    """Three epochs of three steps, of which the last has three batches. The stock run accumulates for them."""

    def collate_and_tell(batch):
        journal.write("batch")
        return collate(batch)

    become_rank()
    kinds = [type("Own", (WithPenalty, each), {}) for each in (transformers.Trainer, LighthouseTrainer)]
    changes = {"gradient_accumulation_steps": 4} if options is None else {}
    if ranks == "fsdp" and options is not None:
        changes = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "FULL_STATE_DICT"}}
    books = {"eval_strategy": "epoch"} if ranks else {}
    args = arguments(directory, num_train_epochs=3, save_steps=4, logging_steps=3, **changes, **books)
    if "fsdp" in changes:
        offer_fsdp_on_cpu()
    options = options and {**options, "global_batch_size": 16}
    data = {"train_dataset": samples(43), "eval_dataset": samples(35, 1) if ranks else None}
    train(options, tiny_model(), args, kinds, **data, data_collator=collate_and_tell)


def grouped_with_workers(directory, options, streams):
    """A sampler of another kind, or three workers of which one has no shard."""
    rows = datasets.Dataset.from_list(samples(43))
    changes = {"dataloader_num_workers": 3} if streams else {"train_sampling_strategy": "group_by_length"}
    args = arguments(
        directory, max_steps=9 if streams else 6, gradient_accumulation_steps=4 if streams else 2, **changes
    )
    data = rows.to_iterable_dataset(num_shards=2) if streams else rows
    train(options, tiny_model(), args, train_dataset=data, data_collator=collate)


def short_epochs(directory, options, **changes):
    class EndsEpochs(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_epoch_stop = state.global_step in (2, 5)

    args = arguments(directory, num_train_epochs=3, **changes)
    train(options, tiny_model(), args, callbacks=[EndsEpochs], train_dataset=samples(43), data_collator=collate)


def with_own_state(directory, options, base="small", counts=False):
    """A callback's count and history weigh the loss, and its logs have what the last pass has left."""

    class Tally:
        def __init__(self, count):
            self.count = count

    class Ramp(transformers.TrainerCallback):
        tally, history, heat = Tally(0), torch.ones(0), 1.0

        def on_step_begin(self, args, state, control, **kwargs):
            model.heat.mul_(0.9)

        def on_epoch_begin(self, args, state, control, **kwargs):
            self.heat *= 0.5

        def on_substep_end(self, args, state, control, **kwargs):
            self.heat *= 0.9
            model.config.heat *= 0.9

        def on_step_end(self, args, state, control, **kwargs):
            self.tally = Tally(self.tally.count + 1)
            self.history = torch.cat([self.history, torch.ones(1)])

    class Criterion(torch.nn.Module):
        passes = 0

        def forward(self, loss):
            self.passes, self.last = self.passes + counts, loss.detach()
            return loss

    class Ramped:
        def train(self, **keywords):
            self.criterion = Criterion()
            return super().train(**keywords)

        def compute_loss(self, *arguments, **keywords):
            loss = self.criterion(super().compute_loss(*arguments, **keywords))
            self.log({"own": loss.item()})
            return loss * model.heat * model.config.heat * ramp.heat / (1 + ramp.tally.count + ramp.history.sum())

        def log(self, logs, *arguments):
            super().log({**logs, "last": float(self.criterion.last)}, *arguments)

    ramp, model = Ramp(), tiny_model()
    model.register_buffer("heat", torch.ones(()))
    model.config.heat, model.config.name_or_path = 1.0, f"/models/{os.getpid()}/{base}"
    kinds = [type("Own", (Ramped, each), {}) for each in (transformers.Trainer, LighthouseTrainer)]
    args = arguments(directory, max_steps=6, max_grad_norm=100)
    train(options, model, args, kinds, callbacks=[ramp], train_dataset=samples(43), data_collator=collate)


def predicting(directory, options):
    """Its evaluations gather values in the trainer."""

    class Gathers:
        def prediction_step(self, *arguments, **keywords):
            outputs = super().prediction_step(*arguments, **keywords)
            self.gathered = [*getattr(self, "gathered", ()), outputs[0].item()]
            return outputs

        def log(self, logs, *arguments):
            super().log({**logs, "gathered": sum(getattr(self, "gathered", ()))}, *arguments)

    kinds = [type("Own", (Gathers, each), {}) for each in (transformers.Trainer, LighthouseTrainer)]
    args = arguments(directory, max_steps=4, eval_strategy="steps", eval_steps=1)
    data = {"train_dataset": samples(43), "eval_dataset": samples(27, 1), "data_collator": collate}
    train(options, tiny_model(), args, kinds, **data)


def folds(directory, options):
    """Two runs in one output folder. The traps see one count of steps."""

    class Counts(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            after_step(6 * len(models) + state.global_step)

    models = torch.nn.ModuleList()
    for fold in range(2):
        parts = (tiny_model(), arguments(directory, num_train_epochs=1, save_strategy="no"), collate, samples(43, fold))
        trainer = transformers.Trainer(*parts) if options is None else LighthouseTrainer(*parts, lighthouse=options)
        trainer.add_callback(Counts)
        trainer.train()
        models.append(trainer.model)
    report(models, drawn=torch.rand(()))


def generating(directory, options):
    """Two evaluations that generate, with metrics by batch. After step 2, the writer also predicts by itself."""
    hits = []

    def by_batch(prediction, compute_result):
        hits.append((prediction.predictions.sum() + prediction.inputs["input_ids"].sum()).item())
        return {"hits": sum(hits), "batches": len(hits)} if compute_result else {}

    class Samples(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2 and state.is_world_process_zero:
                before = len(hits)
                journal.write("alone", **trainer.predict(samples(20, 3)).metrics)
                del hits[before:]

    transformers.set_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    books = {"eval_strategy": "steps", "eval_steps": 2, "batch_eval_metrics": True, "include_for_metrics": ["inputs"]}
    books |= {"predict_with_generate": True, "generation_max_length": 5, "eval_accumulation_steps": 1}
    args = arguments(directory, transformers.Seq2SeqTrainingArguments, max_steps=4, **books)
    parts = (transformers.T5ForConditionalGeneration(config), args, collate, samples(43))
    parts += ({"first": samples(19, 1), "second": samples(5, 2)},)
    kind = type("Own", (LighthouseMixin, transformers.Seq2SeqTrainer), {}) if options else transformers.Seq2SeqTrainer
    trainer = kind(
        *parts, compute_metrics=by_batch, callbacks=[Samples], **({"lighthouse": options} if options else {})
    )
    trainer.train()
    report_of(trainer.model, trainer.state)


def editable(directory, options, **changes):
    class Tells(LighthouseTrainer):
        def training_step(self, model, inputs, num_items_in_batch):
            rows = [row[row > 0].tolist() for row in inputs["input_ids"]]
            journal.write("pass", rows=rows, rate=self.optimizer.param_groups[0]["lr"])
            return super().training_step(model, inputs, num_items_in_batch)

    args = arguments(directory, num_train_epochs=2, lr_scheduler_type="constant", bf16=True, **changes)
    train(options, tiny_model(), args, (None, Tells), train_dataset=samples(43), data_collator=collate)


def on_a_full_disk(directory, options):
    """No file may grow large while the checkpoint of step 2 is written."""

    class FillsDisk(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            limit = 100_000 if state.global_step == 2 else 500_000 if state.global_step == 4 else resource.RLIM_INFINITY
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    args, options = arguments(directory, max_steps=6, save_steps=2), {**options, "checkpoint_dir": None}
    train(options, tiny_model(), args, callbacks=[FillsDisk], train_dataset=samples(43), data_collator=collate)


def refusals(directory):
    def attempt(reason, kind=LighthouseTrainer, lighthouse=None, **changes):
        with pytest.raises(ConfigurationError, match=reason):
            args = arguments(directory, **changes)
            kind(tiny_model(), args, collate, samples(8), lighthouse=lighthouse).train()

    class OwnLoop(LighthouseTrainer):
        def _run_epoch(self, **arguments):
            pass

    class MovesTeacher(LighthouseTrainer):
        def train(self):
            self.teacher = torch.nn.Linear(2, 2).requires_grad_(False)
            super().train()

        def compute_loss(self, *arguments, **keywords):
            self.teacher.bias.data.mul_(0.9)
            return super().compute_loss(*arguments, **keywords)

    attempt("a training pass changes trainer.teacher.bias", kind=MovesTeacher)
    attempt("multiple of the batch size, which is 4", lighthouse={"global_batch_size": 6})
    attempt("takes no sync", lighthouse={"sync": DiLoCo(10)})
    attempt("no argument min_replica", lighthouse={"min_replica": 2})
    attempt("must be a dict", lighthouse=True)
    attempt("auto_find_batch_size", auto_find_batch_size=True)
    attempt("during the backward pass", optim="lomo")
    attempt("loop of its own", kind=OwnLoop)
    with pytest.raises(ConfigurationError, match="must come before"):
        type("Backwards", (trl.SFTTrainer, LighthouseMixin), {})
    with patch.object(transformers, "__version__", "5.16.2"):
        attempt("too old: use 5.17 to 5.27")
    with patch.object(transformers, "__version__", "5.28.0.dev0"):
        LighthouseTrainer(tiny_model(), arguments(directory))
    del os.environ["LIGHTHOUSE_JOB"]
    attempt("no job is named")

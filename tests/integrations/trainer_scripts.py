"""Scripts for Hugging Face's Trainer. They differ from stock ones only in the trainer's class."""

import os
from pathlib import Path

import datasets
import peft
import pytest
import tokenizers
import transformers
import trl

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations.transformers import LighthouseMixin, LighthouseTrainer
from lighthouse_client.training import DiLoCo
from tests.harness import journal
from tests.integrations.scenarios import VOCABULARY, after_step, padded, report, sequences


class Watch(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        journal.write("step_begin", step=state.global_step)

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
        "train_sampling_strategy": "sequential",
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
    state = trainer.state
    kept = ("step", "epoch", "loss", "grad_norm", "learning_rate", "eval_loss", "train_loss", "num_input_tokens_seen")
    logs = [{name: float(entry[name]) for name in kept if name in entry} for entry in state.log_history]
    best = state.best_model_checkpoint and Path(state.best_model_checkpoint).name
    report(trainer.model, steps=output.global_step, logs=logs, best=best)


def indexed(directory, options, resume=None):
    """Four epochs of six steps, of which the last is short."""
    schedule = {"num_train_epochs": 4, "lr_scheduler_type": "cosine", "warmup_steps": 3}
    books = {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 4, "eval_on_start": resume is None}
    books |= {"load_best_model_at_end": True, "include_num_input_tokens_seen": "non_padding"}
    data = {"train_dataset": samples(43), "eval_dataset": samples(43)[:6], "data_collator": collate}
    train(options, tiny_model(), arguments(directory, **schedule, **books), resume=resume, **data)


def streamed_lora(directory, options):
    """It stops early, after a plateau has lowered the rate."""
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(r=2, target_modules=["up_proj"], task_type="CAUSAL_LM"))
    plateau = {"patience": 1, "threshold": 0.5}
    schedule = {"max_steps": 100, "lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": plateau}
    books = {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 2}
    args = arguments(directory, **schedule, **books, metric_for_best_model="loss")
    stream = datasets.Dataset.from_list(samples(24)).to_iterable_dataset(num_shards=3)
    data = {"train_dataset": stream, "eval_dataset": samples(24)[:6], "data_collator": collate}
    stopping = transformers.EarlyStoppingCallback(early_stopping_patience=4, early_stopping_threshold=1.0)
    train(options, model, args, callbacks=[stopping], **data)


class FaultTolerantSFTTrainer(LighthouseMixin, trl.SFTTrainer):
    pass


def supervised(directory, options):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    args = arguments(directory, trl.SFTConfig, max_steps=14, save_steps=7, bf16=False, dataloader_num_workers=1)
    data = {"train_dataset": datasets.Dataset.from_list(samples(43)), "processing_class": tokenizer}
    train(options, tiny_model(), args, kinds=(trl.SFTTrainer, FaultTolerantSFTTrainer), **data)


def shuffled_bfloat16(directory, options):
    def collate_and_tell(batch):
        journal.write("batch", samples=[each["input_ids"] for each in batch])
        return collate(batch)

    args = arguments(directory, train_sampling_strategy="random", num_train_epochs=1, bf16=True)
    train(options, tiny_model(), args, train_dataset=samples(49), data_collator=collate_and_tell)


def refusals(directory):
    def attempt(reason, kind=LighthouseTrainer, lighthouse=None, **changes):
        with pytest.raises(ConfigurationError, match=reason):
            args = arguments(directory, **changes)
            kind(tiny_model(), args, collate, samples(8), lighthouse=lighthouse).train()

    class OwnLoop(LighthouseTrainer):
        def _run_epoch(self, **arguments):
            pass

    attempt("multiple of the batch size, which is 4", lighthouse={"global_batch_size": 6})
    attempt("takes no sync", lighthouse={"sync": DiLoCo(10)})
    attempt("no argument min_replica", lighthouse={"min_replica": 2})
    attempt("must be a dict", lighthouse=True)
    attempt("LengthGroupedSampler", train_sampling_strategy="group_by_length")
    attempt("auto_find_batch_size", auto_find_batch_size=True)
    attempt("during the backward pass", optim="lomo")
    attempt("loop of its own", kind=OwnLoop)
    with pytest.raises(ConfigurationError, match="must come before"):
        type("Backwards", (trl.SFTTrainer, LighthouseMixin), {})
    del os.environ["LIGHTHOUSE_JOB"]
    attempt("no job is named")

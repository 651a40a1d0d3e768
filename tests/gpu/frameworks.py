"""A script for each framework. With `options` it is a rank of a replica, and without, the stock script.

Several ranks use FSDP2. Each takes eight steps of four batches. tests/integrations has the other features.
"""

import dataclasses
import os

import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.utils.data import DataLoader

from tests.gpu.jobs import ON_GPU
from tests.integrations import scenarios
from tests.integrations.scenarios import padded, sequences, token_loss, tokens_and_targets
from tests.training.members import sharing_a_gpu

ROWS, BATCH, BATCHES_PER_STEP, EPOCHS = 32, 2, 4, 2


def run(directory, options, *, script, backend, precision=None):
    ranks = scenarios.become_rank()
    if ON_GPU:  # Every replica has the first two GPUs, as if it were alone on its machine.
        os.environ.update(sharing_a_gpu())
    options = options and {"options": dataclasses.replace(options["options"], backend=backend, bucket_mb=0.02)}
    if ON_GPU and os.environ.get("RANK") == "1":
        delay_unused_prefetches()
    directory.mkdir(exist_ok=True)
    model = script(directory, options, ranks, precision)
    scenarios.report(
        model, on_gpu=next(model.parameters()).is_cuda, sharded=hasattr(next(model.parameters()), "placements")
    )


def delay_unused_prefetches():
    """After an evaluation, FSDP2 prefetches the head for nothing. It must not land in the next pass's weights."""
    unshard = FSDPParamGroup.unshard

    def delayed(group, *arguments):
        is_head = "lm_head" in (group._module_fqn or "")
        if not group.is_unsharded and group._training_state.name == "PRE_BACKWARD" and is_head:
            with torch.cuda.stream(group.comm_ctx.all_gather_stream):
                torch.cuda._sleep(10**9)
        unshard(group, *arguments)

    FSDPParamGroup.unshard = delayed


def adam(model):
    """With a large `eps`, or it would magnify the rounding of tiny gradients."""
    return torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-4)


def loader():
    return DataLoader(sequences(ROWS), BATCH, collate_fn=tokens_and_targets)


def transformers(directory, options, ranks, precision):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

    from lighthouse_client.integrations.transformers import LighthouseTrainer

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, **rest):
            scenarios.after_step(state.global_step)

    def collate(rows):
        return {"input_ids": padded(rows), "attention_mask": padded(rows) > 0, "labels": padded(rows, -100)}

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=scenarios.VOCABULARY, **sizes))
    settings = {"per_device_train_batch_size": BATCH, "gradient_accumulation_steps": BATCHES_PER_STEP // ranks}
    settings |= {"num_train_epochs": EPOCHS, "learning_rate": 1e-3, "adam_epsilon": 1e-4, "max_grad_norm": 0.5}
    settings |= {"eval_strategy": "epoch", "save_steps": 4, "use_cpu": not ON_GPU}
    if precision:
        settings[precision] = True
    if ranks > 1:
        settings |= {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "FULL_STATE_DICT"}}
    args = TrainingArguments(str(directory), **settings)
    if ranks > 1 and not ON_GPU:
        scenarios.offer_fsdp_on_cpu()
    if ranks == 1:
        args._n_gpu = int(ON_GPU)  # Or Trainer would spread each batch over all GPUs.
    parts = (model, args, collate, sequences(ROWS), sequences(8, seed=1))
    trainer = LighthouseTrainer(*parts, lighthouse=options) if options else Trainer(*parts)
    trainer.add_callback(Watch)
    trainer.train()
    return trainer.model


def lightning(directory, options, ranks, precision):
    from lightning import LightningModule, Trainer

    from lighthouse_client.integrations.lightning import LighthouseStrategy

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.network = scenarios.tiny_network()

        def configure_model(self):
            for part in (self.network[1], self.network) if ranks > 1 else ():
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := token_loss(self.network, batch), on_epoch=True)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", token_loss(self.network, batch))

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0:
                scenarios.after_step(self.global_step)

        def configure_optimizers(self):
            return adam(self)

    trainer = Trainer(
        strategy=LighthouseStrategy(**options) if options else "auto",
        accelerator="cuda" if ON_GPU else "cpu",
        devices=min(torch.cuda.device_count(), ranks) if ON_GPU else 1,
        precision={"fp16": "16-mixed", "bf16": "bf16-mixed"}.get(precision),
        default_root_dir=directory,
        max_epochs=EPOCHS,
        accumulate_grad_batches=BATCHES_PER_STEP // ranks,
        gradient_clip_val=0.5,
        limit_val_batches=4,
    )
    trainer.fit(module := Module(), loader(), loader())
    return module if options else module.to(trainer.strategy.root_device)  # Stock Lightning ends on the CPU.


def accelerate(directory, options, ranks, precision):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState

    from lighthouse_client.integrations.accelerate import LighthouseAccelerator

    def train(epochs, batches, step):
        for _ in epochs:
            for batch in batches():
                with accelerator.accumulate(model):
                    accelerator.backward(token_loss(model, batch))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 0.5)
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    scenarios.after_step(step())

    PartialState(cpu=not ON_GPU)
    settings = {"gradient_accumulation_steps": BATCHES_PER_STEP // ranks, "project_dir": str(directory)}
    settings["mixed_precision"] = precision
    if ranks > 1 and not ON_GPU:
        scenarios.offer_fsdp_on_cpu()
    if options:
        sharding = FullyShardedDataParallelPlugin(fsdp_version=2) if ranks > 1 else None
        accelerator = LighthouseAccelerator(**settings, fsdp_plugin=sharding, lighthouse=options)
    else:
        accelerator = Accelerator(**settings)
    model, optimizer, data = accelerator.prepare(model := scenarios.tiny_network(), adam(model), loader())
    if options:
        with accelerator.job(data, epochs=EPOCHS) as loop:
            train(loop.epochs(), loop.batches, lambda: loop.step)
    else:
        train(range(EPOCHS), lambda: data, lambda: None)
    return accelerator.unwrap_model(model)

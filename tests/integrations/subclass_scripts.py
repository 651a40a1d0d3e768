"""Common things that a subclass of Trainer does in its passes and evaluations."""

import sys

import numpy as np
import torch
import torchmetrics
import transformers

from lighthouse_client.integrations import auto
from lighthouse_client.integrations.transformers import LighthouseTrainer
from tests.integrations.scenarios import VOCABULARY, become_rank
from tests.integrations.trainer_scripts import arguments, collate, samples, tiny_model, train


def train_with(mixin, directory, options, **changes):
    kinds = [type("Own", (mixin, each), {}) for each in (transformers.Trainer, LighthouseTrainer)]
    data = {"train_dataset": samples(43), "eval_dataset": samples(27, 1), "data_collator": collate}
    train(options, tiny_model(), arguments(directory, max_steps=14, **changes), kinds, **data)


def adversarial(directory, options, compiled=False):
    """A pass moves a weight and puts it back, keeps a cache in a list, and leaves its loss for `log`."""

    class Adversarial:
        def __init__(self, *given, **keywords):
            super().__init__(*given, **keywords)
            self.backup, self.masks, self.last = {}, [], {}

        def compute_loss(self, model, inputs, **keywords):
            length = inputs["input_ids"].shape[1]
            if not self.masks or len(self.masks[0]) != length:
                self.masks = [torch.ones(length, 2048), torch.zeros(length, 2048)]
            loss = super().compute_loss(model, inputs, **keywords) * self.masks[0].mean()
            self.last = {"last": loss.item()}
            return loss

        def training_step(self, model, *given):
            weight = self.model.get_input_embeddings().weight
            self.backup["embedding"] = weight.data.clone()
            weight.data.add_(0.01 * weight.data.sign())
            loss = super().training_step(model, *given)
            weight.data, self.backup = self.backup["embedding"], {}
            return loss

        def log(self, logs, *given):
            super().log(logs | self.last, *given)

    train_with(Adversarial, directory, options, **({"torch_compile_backend": "eager"} if compiled else {}))


def attacking(directory, options):
    """Its second loss is at weights that it has moved along the gradients."""

    class Attacking:
        def training_step(self, model, *given):
            loss, weight = super().training_step(model, *given), self.model.get_input_embeddings().weight
            before = weight.data.clone()
            weight.data.add_(0.01 * weight.grad.sign())
            super().training_step(model, *given)
            weight.data = before
            return loss

    train_with(Attacking, directory, options)


def classifying(directory, options):
    """The model notes its kind of problem in its configuration, in the first pass."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=VOCABULARY, **sizes))
    data = [{"input_ids": torch.tensor([1, 2, number]), "labels": number % 2} for number in range(16)]
    trainer = LighthouseTrainer(model, arguments(directory, max_steps=2), train_dataset=data, lighthouse=options)
    trainer.train()
    assert model.config.problem_type == "single_label_classification"


def with_a_static_graph(directory, options):
    become_rank()
    train_with(type("Plain", (), {}), directory, options, ddp_static_graph=True)


def clipping_late(directory, options):
    class Clipping:
        def training_step(self, model, *given):
            loss = super().training_step(model, *given)
            if self.state.global_step >= 9:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            return loss

    train_with(Clipping, directory, options)


def appending(directory, options, where):
    def append(line):
        with open(directory / "lines", "a") as file:
            file.write(f"{line}\n")

    class InPass:
        def training_step(self, *given):
            append(loss := super().training_step(*given))
            return loss

    class InHook:
        def __init__(self, *given, **keywords):
            super().__init__(*given, **keywords)
            self.file = open(directory / "lines", "w")  # noqa: SIM115

        def log(self, logs, *given):
            print(logs, file=self.file, flush=True)
            super().log(logs, *given)

    class ByFlag:
        def __init__(self, *given, **keywords):
            super().__init__(*given, **keywords)
            self.is_main = self.is_world_process_zero()

        def log(self, logs, *given):
            if self.is_main:
                append(logs)
            super().log(logs, *given)

    class OnWriter:
        def log(self, logs, *given):
            if self.state.is_world_process_zero:
                append(logs)
            super().log(logs, *given)

    train_with({"pass": InPass, "hook": InHook, "flag": ByFlag, "writer": OnWriter}[where], directory, options)


def scoring(directory, options):
    """Its evaluation adds to an array and to a metric, in place."""

    class Scoring:
        def __init__(self, *given, **keywords):
            super().__init__(*given, **keywords)
            self.counts, self.mean = np.zeros(VOCABULARY), torchmetrics.MeanMetric()

        def prediction_step(self, model, inputs, *given, **keywords):
            outputs = super().prediction_step(model, inputs, *given, **keywords)
            np.add.at(self.counts, inputs["input_ids"].flatten().numpy(), 1)
            self.mean.update(outputs[0])
            return outputs

        def evaluate(self, *given, **keywords):
            metrics = super().evaluate(*given, **keywords)
            self.log({"tokens": float(self.counts.sum()), "mean": float(self.mean.compute())})
            return metrics

    train_with(Scoring, directory, options, eval_strategy="steps", eval_steps=3)


def counting(directory, options, flags):
    """This file, as `lighthouse-run --auto` runs it with those flags."""
    auto.main([*flags, __file__, str(directory)])


if __name__ == "__main__":

    class Counting:
        passes = 0

        def training_step(self, *given):
            self.passes += 1
            return super().training_step(*given)

    train_with(Counting, sys.argv[1], None)

"""What the libraries around Hugging Face's Trainer do, one habit to a script."""

import os

import datasets
import peft
import transformers
import trl

from lighthouse_client.integrations.transformers import LighthouseMixin
from tests.integrations import trainer_scripts
from tests.integrations.scenarios import VOCABULARY, assert_close, sequences
from tests.integrations.trainer_scripts import collate, samples, tiny_model, tiny_tokenizer

TEXTS = [" ".join(map(str, each)) + " " for each in sequences(200)]
PAIRS = [{"anchor": TEXTS[at], "positive": TEXTS[at + 60]} for at in range(40)]
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}


def train(directory, options, model, parts=None, kind=transformers.Trainer, config=None, **changes):
    """Three epochs of four steps, with an evaluation after each."""
    usual = {"num_train_epochs": 3, "eval_strategy": "epoch", "per_device_eval_batch_size": 4, "bf16": False}
    args = trainer_scripts.arguments(directory, config or transformers.TrainingArguments, **usual | changes)
    data = {"train_dataset": samples(27), "eval_dataset": samples(13, 1), "data_collator": collate}
    kinds = [kind, type(kind.__name__, (LighthouseMixin, kind), {})]
    trainer_scripts.train(options, model, args, kinds, **data | (parts or {}))


def parts_of(rows):
    train_rows, eval_rows = map(datasets.Dataset.from_list, (rows[:27], rows[27:40]))
    return {"train_dataset": train_rows, "eval_dataset": eval_rows, "data_collator": None}


def saved_encoder(directory, kind):
    transformers.set_seed(0)
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    for part in (kind(transformers.BertConfig(**SIZES, num_attention_heads=2, **no_dropout)), tiny_tokenizer()):
        part.save_pretrained(folder := directory.parent / str(os.getpid()) / "encoder")
    return str(folder)


def with_experts(directory, options):
    """Its loss needs the router's logits, which transformers captures with hooks that it adds in the first pass."""
    transformers.set_seed(0)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, **heads, output_router_logits=True))
    train(directory, options, model, prediction_loss_only=True)


def grouped(directory, options):
    train(directory, options, tiny_model(), train_sampling_strategy="group_by_length", eval_on_start=True)


def with_bema(directory, options):
    class Exporting(transformers.TrainerCallback):
        def on_train_end(self, args, state, control, model, **_):
            model.load_state_dict(bema.running_model.state_dict())

    bema = trl.BEMACallback(update_freq=2)
    train(directory, options, tiny_model(), {"callbacks": [bema, Exporting()]})


def with_adalora(directory, options):
    class Allocating(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            model.base_model.update_and_allocate(state.global_step)

    schedule = {"init_r": 6, "target_r": 2, "tinit": 2, "tfinal": 3, "deltaT": 2, "total_step": 12}
    config = peft.AdaLoraConfig(**schedule, target_modules=["up_proj", "q_proj"], task_type="CAUSAL_LM")
    train(directory, options, peft.get_peft_model(tiny_model(), config), {"callbacks": [Allocating()]})


def with_orpo(directory, options):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    rows = [{"prompt": TEXTS[at], "chosen": TEXTS[at + 60], "rejected": TEXTS[at + 120]} for at in range(40)]
    parts = parts_of(rows) | {"processing_class": tiny_tokenizer()}
    train(directory, options, tiny_model(), parts, ORPOTrainer, ORPOConfig)


def with_splade(directory, options):
    """It logs the parts of its loss, and shuffles its evaluation."""
    from sentence_transformers import SparseEncoder, SparseEncoderTrainer, SparseEncoderTrainingArguments
    from sentence_transformers.sparse_encoder import losses

    model = SparseEncoder(saved_encoder(directory, transformers.BertForMaskedLM), device="cpu")
    loss = losses.SpladeLoss(model, losses.SparseMultipleNegativesRankingLoss(model), 0.1, 0.1)
    parts = parts_of(PAIRS) | {"loss": loss}
    train(directory, options, model, parts, SparseEncoderTrainer, SparseEncoderTrainingArguments)


def with_a_librarys_tally(directory, options):
    from tests.integrations.library_scripts import install

    train(directory, options, tiny_model(), kind=install(directory).Tallying)


def with_a_collator_that_grows(directory, options):
    class Collator:
        length = 3

        def __call__(self, rows):
            return collate([{"input_ids": each["input_ids"][: self.length]} for each in rows])

    class Growing(transformers.TrainerCallback):
        def on_epoch_begin(self, args, state, control, train_dataloader, **_):
            train_dataloader.collate_fn.data_collator.length += 1

    train(directory, options, tiny_model(), {"data_collator": Collator(), "callbacks": [Growing()]})


def reading_the_evaluations_loader(directory, options):
    class Reading(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, eval_dataloader, **_):
            state.log_history[-1]["tokens"] = sum(int(each["input_ids"].sum()) for each in eval_dataloader)

    train(directory, options, tiny_model(), {"callbacks": [Reading()]})


def grouped_with_persistent_workers(directory, options):
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    train(directory, options, tiny_model(), train_sampling_strategy="group_by_length", **workers)


def with_longrope(directory, options):
    """It takes other frequencies for a batch of over 12 tokens."""
    transformers.set_seed(0)
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 2.0}
    rope |= {"original_max_position_embeddings": 12, "rope_theta": 100.0}
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=2, rope_parameters=rope, max_position_embeddings=24)
    train(directory, options, transformers.LlamaForCausalLM(config))


def with_a_largest_metric(directory, options):
    """As TRL's trainers that log an extreme of what their passes have gathered."""

    class Largest(trl.SFTTrainer):
        def log(self, logs, start_time=None):
            super().log(logs | {"largest": max(self._metrics["train"]["entropy"], default=0)}, start_time)

    parts = parts_of([{"text": each} for each in TEXTS]) | {"processing_class": tiny_tokenizer()}
    train(directory, options, tiny_model(), parts, Largest, trl.SFTConfig)


def with_an_evaluator(directory, options):
    """The evaluator appends a row to its CSV file, and the model's card has a table of the logs."""
    import sentence_transformers
    from sentence_transformers.sentence_transformer import evaluation, losses

    model = sentence_transformers.SentenceTransformer(saved_encoder(directory, transformers.BertModel), device="cpu")
    parts = parts_of(PAIRS) | {"loss": losses.MultipleNegativesRankingLoss(model)}
    parts["evaluator"] = evaluation.TripletEvaluator(TEXTS[:8], TEXTS[8:16], TEXTS[16:24])
    kinds = sentence_transformers.SentenceTransformerTrainer, sentence_transformers.SentenceTransformerTrainingArguments
    train(directory, options, model, parts, *kinds)


def saving_before_training(directory, options):
    """It evaluates first, and finds what it has saved. The first epoch's weights stay the best."""

    class Keeping(transformers.Trainer):
        def evaluate(self, *arguments, **keywords):
            if self.state.global_step <= 4:
                self.save_model(directory / "best")
                (directory / f"best/{self.state.global_step}").touch()
            return super().evaluate(*arguments, **keywords)

        def train(self, **keywords):
            self.model.save_pretrained(directory / "best")
            if (directory / "best/4").exists():  # At the start, other replicas are writing these files too.
                assert_close(self.best(), self.model.state_dict())
            self.evaluate()
            output = super().train(**keywords)
            self.model.load_state_dict(self.best())
            return output

        def best(self):
            return type(self.model).from_pretrained(directory / "best").state_dict()

    train(directory, options, tiny_model(), kind=Keeping)

"""examples/lora.py, with a tiny model of distilgpt2's class, against one plain process."""

import random
import re

import pytest
import torch
from safetensors.torch import load_file

from tests.loops.texts import assert_near

WORDS = ["<end>", *"abcdefghij"]


def one_process(directory):
    """Write the model and the texts, and train on them with no Replica."""
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")
    sizes = {"vocab_size": len(WORDS), "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    torch.manual_seed(1)
    base = GPT2LMHeadModel(
        GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    )
    for part in (tokenizer, base):
        part.save_pretrained(directory / "tiny")
    lengths = random.Random(0).choices([1, 2, 10], k=70)
    lines = [" ".join(WORDS[1 : 1 + length]) for length in lengths]
    (directory / "train.txt").write_text("\n".join(lines[:60]))
    (directory / "held-out.txt").write_text("\n".join(lines[60:]))

    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))
    optimizer, losses = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 2e-3), []

    def loss_of(texts):
        batch = tokenizer([text + "<end>" for text in texts], padding=True, return_tensors="pt")
        return model(batch.input_ids, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss

    for step in range(5):
        optimizer.zero_grad()
        (loss := loss_of(lines[11 * step : 11 * (step + 1)])).backward()
        losses += [] if step % 4 else [loss.item(), loss_of(lines[60:]).item()]
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    torch.save((losses, get_peft_model_state_dict(model)), directory / "expected.pt")


def test_two_replicas_make_the_adapter_that_one_process_does(scenario, tmp_path):
    scenario.call(one_process, tmp_path)
    flags = [f"--model={tmp_path / 'tiny'}", f"--held-out={tmp_path / 'held-out.txt'}", f"--output-dir={tmp_path}"]
    flags += ["--steps=5", "--global-batch-size=11", "--evaluate-every=4", "--min-replicas=2"]
    replicas = [scenario.start_example(name, "lora.py", tmp_path / "tr*.txt", *flags) for name in "ab"]

    losses, adapter = torch.load(tmp_path / "expected.pt")
    for replica in replicas:
        assert replica.exit_code() == 0, replica.log()
        assert list(map(float, re.findall(r"loss (\d\.\d+)", replica.log()))) == pytest.approx(losses, abs=1e-4)
    assert losses[3] < losses[1]
    assert_near(load_file(tmp_path / "adapter_model.safetensors"), adapter, atol=1e-5)

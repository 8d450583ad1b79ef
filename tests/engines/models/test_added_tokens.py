"""Every table with a row for each token grows with the vocabulary."""

import pytest
import torch
from transformers import AutoConfig

import engines
from engines.models.loading import load_model
from tests.support import tiny
from tests.support.adapter_jobs import fine_tune, read_json
from tests.support.multimodal import load, save_multimodal_lm

PLAIN_PATHS = ("--packing", "false", "--fused_loss", "false", "--sample_answers", 0)
# In Gemma 3n, the last two are an image's and a sound's, and lie past the end of the per-layer table.
OLD_TOKENS = torch.tensor([[5, 9, 7, 250, 255]])


@pytest.mark.parametrize("model_type", ["gemma4", "gemma3n", "mllama"])
def test_a_larger_vocabulary_leaves_the_old_tokens_logits_as_they_were(model_type, tmp_path):
    base = save_multimodal_lm(tmp_path, model_type)
    config = AutoConfig.from_pretrained(base)
    config.text_config.vocab_size += 20
    grown = load_model(engines.Pretrained(base, config=config), torch.device("cpu"))
    torch.testing.assert_close(grown(OLD_TOKENS).logits[..., :257], load(base)(OLD_TOKENS).logits)
    assert grown(torch.tensor([[5, 276]])).logits.shape[-1] == 277


@pytest.mark.parametrize("model_type", ["gemma4", "gemma3n"])
def test_an_added_token_trains_its_row_of_the_per_layer_embeddings(model_type, tmp_path):
    base = save_multimodal_lm(tmp_path / "base", model_type)
    run = fine_tune(base, tmp_path / "run", "--added_tokens", "Count", "unused", *PLAIN_PATHS)
    used, unused = load(run).model.language_model.embed_tokens_per_layer.weight[257:]
    assert not torch.equal(used, unused)


def test_a_placeholder_token_past_the_vocabulary_does_not_grow_it(tmp_path):
    base, tokenizer = save_multimodal_lm(tmp_path / "base", "mllama"), tiny.byte_tokenizer()
    tokenizer.add_tokens(["<|image|>"], special_tokens=True)
    tokenizer.save_pretrained(base)
    run = fine_tune(base, tmp_path / "run", *PLAIN_PATHS)
    assert read_json(run / "config.json")["text_config"]["vocab_size"] == 257


def test_an_adapter_trains_an_added_tokens_rows_where_the_embeddings_have_spare_ones(tmp_path):
    base = save_multimodal_lm(tmp_path / "base", "mllama")
    run = fine_tune(base, tmp_path / "run", "--use_peft", "--added_tokens", "Count", *PLAIN_PATHS)
    assert list(read_json(run / "adapter_config.json")["trainable_token_indices"].values()) == [[257], [257]]

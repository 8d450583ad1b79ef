"""The decoding flags of `finetune generate`, against plain transformers."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from finetune import cli
from tests.support import tiny

PROMPT, NEW_TOKENS = "one two", 12


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With tied embeddings, a model of random weights repeats the last token."""
    return tiny.save_causal_lm(tmp_path_factory.mktemp("model"), "llama_tied", vocab_size=257)


@pytest.fixture
def ours(model, tmp_path, capsys):
    def generate(*flags):
        (tmp_path / "prompts.txt").write_text(PROMPT)
        words = [model, "--prompt_file", tmp_path / "prompts.txt", "--max_new_tokens", NEW_TOKENS, *flags]
        assert cli.main(["generate", *map(str, words)]) == 0
        return json.loads(capsys.readouterr().out)["generated"]

    return generate


def greedy(model, **keywords):
    tokenizer = tiny.byte_tokenizer()
    ids = torch.tensor([tokenizer.encode(PROMPT)])
    output = AutoModelForCausalLM.from_pretrained(model).generate(ids, max_new_tokens=NEW_TOKENS, **keywords)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


def test_repetition_penalty_gives_what_it_does_in_transformers(model, ours):
    assert ours("--repetition_penalty", 5) == greedy(model, repetition_penalty=5.0) != greedy(model)


@pytest.mark.parametrize(("flag", "narrow", "wide"), [("--top_p", 1e-6, 0.9), ("--top_k", 1, 100)])
def test_sampling_from_the_likeliest_token_alone_is_greedy(flag, narrow, wide, model, ours):
    assert ours(flag, narrow) == greedy(model) != ours(flag, wide)

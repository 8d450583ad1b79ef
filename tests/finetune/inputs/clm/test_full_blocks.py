"""--group_texts fills blocks with documents, drops no token, and can restart at any block."""

import itertools
import random

import pytest

from engines.errors import UsageError
from finetune.inputs.chat.records import Completion, Document
from finetune.inputs.clm.encoding import Encoded
from finetune.inputs.clm.fitting import Fitter
from finetune.inputs.clm.options import ClmDataOptions
from tests.support.tiny import byte_tokenizer

TEXTS = ["abc", "defghijklmn", "o", "pqrstu"]


def shown(train, tokenizer, key="input_ids"):
    tokens = ([tokenizer.decode([token]) if token >= 0 else "-" for token in example[key]] for example in train)
    return ["".join(each).replace(tokenizer.eos_token, "$") for each in tokens]


def test_documents_fill_blocks_and_their_first_tokens_are_targets_only_if_they_attend_across(load):
    tokenizer, rows = byte_tokenizer(), [{"text": text} for text in TEXTS]
    apart = load(rows, tokenizer, max_length=8, group_texts=True).train
    across = load(rows, tokenizer, max_length=8, group_texts=True, attend_across_documents=True).train
    assert shown(apart, tokenizer) == shown(across, tokenizer) == ["abc$defg", "hijklmn$", "o$pqrst", "u$"]
    assert shown(apart, tokenizer, "labels") == ["-bc$-efg", "-ijklmn$", "-$-qrst", "-$"]
    assert [example["document_lengths"].tolist() for example in apart] == [[4, 4], [8], [2, 5], [2]]
    assert shown(across, tokenizer, "labels") == ["-bc$defg", "-ijklmn$", "-$pqrst", "-$"]
    assert "document_lengths" not in across[0]
    assert (apart.count_targets(), across.count_targets()) == (19, 21)


def test_a_completion_is_neither_joined_nor_split_and_the_user_is_told(load, write, said):
    tokenizer = byte_tokenizer()
    texts = [write([{"text": text}], f"{text}.jsonl") for text in ("abc", "xy")]
    completions = write([{"prompt": "p", "completion": "q"}] * 2)
    files = tuple(map(str, (texts[0], completions, texts[1])))
    train = load(files, tokenizer, max_length=8, group_texts=True, chat_template="none").train
    assert shown(train, tokenizer, "labels") == ["-bc$", "-q$", "-q$", "-y$"]
    assert "In 2 of 4 rows (50%), the row is not plain text, so --group_texts leaves it" in said.text


def test_training_files_share_blocks_and_validation_files_with_a_loss_each_do_not(load, write):
    tokenizer = byte_tokenizer()
    files = tuple(str(write([{"text": text}], f"{text}.jsonl")) for text in ("abc", "xy"))
    examples = load(files, tokenizer, validation_file=files, max_length=8, group_texts=True)
    assert shown(examples.train, tokenizer) == ["abc$xy$"]
    assert shown(examples.validation, tokenizer) == ["abc$", "xy$"]


def test_attention_across_documents_needs_them_joined():
    with pytest.raises(UsageError, match="--attend_across_documents needs --group_texts"):
        ClmDataOptions(attend_across_documents=True)


def random_entries(generator):
    """Documents, some of them in pieces, and a few completions. No token occurs twice."""
    tokens, entries = itertools.count(), []
    for _ in range(12):
        sizes = [generator.randint(2, 12), *(generator.randint(0, 3) for _ in range(generator.choice([0, 0, 2])))]
        kind = Completion if sizes == [2] else Document
        for number, size in enumerate(sizes, 1):
            ids = list(itertools.islice(tokens, size))
            entries.append(Encoded(kind, ids, [(0, size)], continues=number < len(sizes)))
    return entries


@pytest.mark.parametrize("group_texts", [False, True])
@pytest.mark.parametrize("max_length", [2, 3, 7])
def test_every_token_is_kept_and_a_restart_at_any_example_gives_the_rest(group_texts, max_length):
    def fitted(entries, first=0, offset=None):
        fitter = Fitter(ClmDataOptions(group_texts=group_texts), max_length, offset)
        examples = [each for index in range(first, len(entries)) for each in fitter.add(index, entries[index])[0]]
        return examples + fitter.finish()

    for seed in range(5):
        entries = random_entries(random.Random(seed))
        examples = fitted(entries)
        tokens = [token for example in examples for token in example.ids]
        # Only blocks of two may have to repeat a token.
        assert (list(dict.fromkeys(tokens)) if max_length == 2 else tokens) == list(range(max(tokens) + 1))
        assert len(set(tokens)) == sum(len(entry.ids) for entry in entries)
        assert all(2 <= len(example.ids) <= max_length for example in examples)
        for number, example in enumerate(examples):
            assert fitted(entries, example.entry, example.offset) == examples[number:]

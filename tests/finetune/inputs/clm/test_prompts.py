"""The prompts that `finetune generate` reads from a file."""

import pytest

from engines.errors import UsageError
from finetune.inputs.clm.examples import load_clm_examples
from finetune.inputs.clm.options import ClmDataOptions
from finetune.inputs.clm.prompts import Prompter, read_prompts
from finetune.inputs.options import ReadingOptions
from finetune.inputs.readers import FileSplit
from tests.support.chats import assistant, chat, system, tiny_tokenizer, user


@pytest.mark.parametrize(
    ("template", "row"),
    [
        ("chatml", {"instruction": "Say", "input": "this", "output": "Yes", "system": "Be brief"}),
        ("llama3", chat(system("Be brief"), user("Hello"), assistant("Yes", weight=0), user("And?"), assistant("No"))),
        ("gemma", {"Question": "Paris?", "Answer": "Yes"}),
        (None, {"prompt": "the cat sat on ", "completion": "the mat"}),
        (None, {"prompt": "<s>the cat\n", "completion": "sat"}),
    ],
)
def test_a_rows_prompt_is_the_tokens_that_training_put_before_its_completion(template, row, write, tmp_path):
    file, tokenizer = write([row]), tiny_tokenizer(template)
    options = ClmDataOptions(train_file=file)
    (example,) = load_clm_examples(options, tokenizer, model_limit=None, cache_dir=str(tmp_path), seed=0).train
    prompter = Prompter(tokenizer, None, None, None)
    (prompt,) = read_prompts(FileSplit((file,), ReadingOptions()), prompter, column=None, skip_bad_rows=False)
    assert prompt.ids == example["input_ids"][: (example["labels"] != -100).argmax()].tolist()


def test_bad_prompts_are_named_together(write):
    rows = [{"prompt": "Fine"}, {"prompt": " "}, {"query_text": "Hm"}, {"prompt": "x" * 99}]
    split = FileSplit((write(rows),), ReadingOptions())
    with pytest.raises(
        UsageError, match=r"(?s)line 2: the prompt is empty.*line 3: .*--prompt_column.*line 4: .*takes 50"
    ):
        read_prompts(split, Prompter(tiny_tokenizer("chatml"), None, None, 50), column=None, skip_bad_rows=False)

"""Questions on short texts, a tokenizer of characters for them, and run_qa.py's windows made by that tokenizer."""

import json
import string

from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

_NOTES = [
    ("Who came?", "Ada came on Monday with a red tandem, and left it by the door.", "Ada"),
    ("With what?", "Ada came on Monday with a red tandem, and left it by the door.", "red tandem"),
    ("Price?", "It is ready.", None),
    ("Where?", "The pump, the spare tubes and the small spanners are kept in the shed.", "shed"),
    ("When?", "Open at nine.", "nine"),
    ("Who left?", "The bell rang twice before noon, but no one was there at all.", None),
]


def row(question, context, answer):
    answers = {"text": [answer] if answer else [], "answer_start": [context.index(answer)] if answer else []}
    return {"question": question, "context": context, "answers": answers}


ROWS = [row(*note) for note in _NOTES]


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(each)}\n" for each in rows))
    return path


def character_tokenizer(**options):
    """BERT's kind, with a token for each character that is not a space."""
    characters = string.ascii_letters + string.digits + string.punctuation
    tokens = ["[UNK]", "[CLS]", "[SEP]", *characters, *(f"##{character}" for character in characters)]
    vocabulary = {token: number for number, token in enumerate(tokens)} | {"[PAD]": len(tokens)}
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "sep", "pad")}
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **special, **options)


def plain_windows(tokenizer, row, max_length, stride):
    """The model's inputs and labels for each window, and its offsets, which are None outside the context."""
    limits = {"truncation": "only_second", "max_length": max_length, "stride": stride}
    batch = tokenizer(row["question"], row["context"], return_overflowing_tokens=True, **limits)
    for window in batch.encodings:
        places = [None, None]
        for text, start in zip(row["answers"]["text"][:1], row["answers"]["answer_start"], strict=False):
            places = [window.char_to_token(place, 1) for place in (start, start + len(text) - 1)]
        start, end = (0, 0) if None in places else places
        offsets = [span if side == 1 else None for span, side in zip(window.offsets, window.sequence_ids, strict=True)]
        inputs = {"input_ids": window.ids, "token_type_ids": window.type_ids}
        yield inputs | {"start_positions": start, "end_positions": end}, offsets

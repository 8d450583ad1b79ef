"""CoNLL files, as corpora ship them and as users save them."""

import json

import pytest

from engines import UsageError
from finetune.inputs.chat.values import parsed
from finetune.inputs.options import DataOptions
from finetune.inputs.readers import open_split
from finetune.inputs.rows import RowErrors
from finetune.inputs.tag.options import TagDataOptions

SENTENCES = [(["#", "EU", "rejects", '"'], ["O", "B-ORG", "O", "O"]), (["#Oslo", "#", "é"], ["B-LOC", "O", "O"])]


def written(line, between="\n"):
    return between.join(
        "".join(line.format(n=n, w=w, t=t) + "\n" for n, (w, t) in enumerate(zip(*each, strict=True), 1))
        for each in SENTENCES
    )


def read(path, options=TagDataOptions, **flags):
    errors = RowErrors()
    split = open_split(options(train_file=str(path), **flags), "train")
    rows = list(errors.counting_as_good(split.rows(errors, known_columns=("tokens",))))
    errors.finish()
    return rows


FILES = {
    "tabs.conll": written("{w}\t{t}"),
    "spaces.txt": written("{w}   {t} "),
    "eng.train": "-DOCSTART- -X- -X- O\n\n" + written("{w} NN I-NP {t}", "\n-DOCSTART- -X- -X- O\n\n"),
    "excel.tsv": ("\ufeffWord\tTag\n" + written("{w}\t{t}", "\t\n\t\n")).replace("\n", "\r\n"),
    "comments.conll": "# id 7 domain=en\n" + written("{w} _ _ {t}", "\n# id 8 domain=en\n").rstrip(),
    "numbered.iob2": "# sent_id = 1\n" + written("{n}\t{w}\t{t}\t-\t-", "\n#text=Oslo\n"),
    "commas.conll": "# text = well, question, answer\n" + written("{w} {t}"),
    "titled.conll": "Sentence #\tWord\tPOS\tTag\n" + written("s{n}\t{w}\tNN\t{t}"),
    "tag first.bio": written("{t}\t{w}"),
    "quoted.txt": written('"{w}"\t"{t}"').replace('"""', '""""'),
    "nested.tsv": "#\thttp://example.org\t[2009]\n" + written("{n}\t{w}\t{t}\tO"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_the_same_sentences(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert [(row.fields["tokens"], row.fields["ner_tags"]) for row in read(tmp_path / name)] == SENTENCES


def test_another_delimiter_can_be_named(tmp_path):
    (tmp_path / "a.csv").write_text('word,tag\nOslo,B-LOC\n",",O\n,\nso,O\n')
    rows = read(tmp_path / "a.csv", file_format="conll", delimiter=",")
    assert [row.fields["tokens"] for row in rows] == [["Oslo", ","], ["so"]]


def test_conll_u_gives_the_words_of_a_contraction(tmp_path):
    lines = [("1-2", "zum", "_"), ("1", "zu", "ADP"), ("2", "dem", "DET"), ("2.1", "x", "X"), ("3", "1 000", "NUM")]
    body = "".join(f"{n}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n" for n, word, tag in lines)
    (tmp_path / "de.conllu").write_text(f"# text = zum 1 000\n{body}")
    (row,) = read(tmp_path / "de.conllu")
    assert (row.fields["tokens"], row.fields["upos"]) == (["zu", "dem", "1 000"], ["ADP", "DET", "NUM"])


def test_a_line_with_no_tag_is_named(tmp_path):
    (tmp_path / "a.conll").write_text("a O\nb O\n\n#c\nd O\n")
    with pytest.raises(UsageError, match=r"a\.conll, line 4: the line has 1 column, and the file's others have 2"):
        read(tmp_path / "a.conll")


def test_prose_and_other_jobs_text_stay_plain_text(tmp_path):
    (tmp_path / "words.txt").write_text(FILES["spaces.txt"])
    (tmp_path / "prose.txt").write_text("Ada came home\n\nBo left early\nWe stayed in\n")
    assert list(read(tmp_path / "words.txt", DataOptions)[0].fields) == ["text"]
    assert list(read(tmp_path / "prose.txt")[0].fields) == ["text"]


def test_other_jobs_read_their_folders_and_tables_as_they_did_before_conll(tmp_path):
    (tmp_path / "train.tsv").write_text("tokens\tlabel\nso\tO\nOslo\tB-LOC\n")
    (tmp_path / "test.conll").write_text(FILES["tabs.conll"])
    (tmp_path / "people.bio").write_text('{"text": "Ada"}\n')
    assert [row.fields["tokens"] for row in read(tmp_path, DataOptions)] == ["so", "Oslo"]
    assert read(tmp_path / "people.bio", DataOptions)[0].fields == {"text": "Ada"}


def test_tagging_reads_a_folders_conll_files_beside_its_others(tmp_path):
    (tmp_path / "a.conll").write_text(FILES["tabs.conll"])
    # Another job reads them if they are all there is, and can then say which job they are for.
    assert len(read(tmp_path, DataOptions)) == 2
    (tmp_path / "b.jsonl").write_text('{"tokens": ["so"], "ner_tags": ["O"]}\n')
    assert len(read(tmp_path)) == 3


def test_numpys_strings_are_kept_apart_and_a_text_that_only_looks_like_them_is_unchanged():
    assert parsed(""" ['a' "it's"\n 'b']""") == ["a", "it's", "b"]
    assert parsed(r"['\x' 'b']") == r"['\x' 'b']"


def test_wnut_reads_the_same_as_its_json(shared_data):
    expected = [json.loads(line) for line in (shared_data / "wnut17/dev.jsonl").read_text().split("\n") if line]
    assert [row.fields for row in read(shared_data / "wnut17/dev.conll")] == expected

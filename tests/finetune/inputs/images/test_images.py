"""From users' folders and list files to checked images with their classes."""

import json
import logging
import os
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from engines.errors import UsageError
from finetune import cli
from finetune.inputs.images import checking
from finetune.inputs.images.corpus import load_corpus
from finetune.inputs.images.dataset import ImageDataset
from finetune.inputs.images.decoding import BadImage, open_image
from finetune.inputs.images.options import Augmentation, ImageDataOptions
from finetune.inputs.images.unlabelled import images_to_label
from finetune.inputs.labels.class_names import MODEL, ClassNames
from finetune.inputs.options import DataOptions
from tests.support.images import PREPROCESSING, save_class_folders, save_image

PREPARED = {**PREPROCESSING, "input_size": (3, 16, 16)}


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("finetune"), "propagate", True)
    caplog.set_level(logging.INFO, "finetune")
    return caplog


def load(model_classes=(), trains=True, **flags):
    known = ClassNames(tuple(model_classes), MODEL, None)
    return load_corpus(ImageDataOptions(**flags), trains=trains, of_model=known, cache_dir=None, seed=0)


def named(corpus, split="train"):
    images = corpus.sets[split]
    return [(Path(path).name, corpus.class_names[t]) for path, t in zip(images.paths, images.targets, strict=True)]


def test_the_cifar_subset_has_its_published_counts(shared_data):
    corpus = load(data_dir=shared_data / "cifar10_subset")
    assert " ".join(corpus.class_names) == "airplane automobile bird cat deer dog frog horse ship truck"
    assert {split: len(images.paths) for split, images in corpus.sets.items()} == {"train": 2000, "test": 500}
    for images in corpus.sets.values():
        assert [Path(path).parent.name for path in images.paths] == [corpus.class_names[t] for t in images.targets]


def palette_with_a_clear_colour():
    image = Image.new("P", (8, 8), 0)
    image.putpalette([0, 0, 0])
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (8, 8), 90), (90, 90, 90)),
        ("bilevel.bmp", Image.new("1", (8, 8), 1), (255, 255, 255)),
        ("deep.png", Image.fromarray(np.full((8, 8), 90 * 257, np.uint16)), (90, 90, 90)),
        ("deep.pgm", Image.fromarray(np.full((8, 8), 90 * 257, np.uint16)), (90, 90, 90)),
        ("opaque.png", Image.new("RGBA", (8, 8), (10, 20, 30, 255)), (10, 20, 30)),
        ("clear.png", Image.new("RGBA", (8, 8), (10, 20, 30, 0)), (255, 255, 255)),
        ("half_clear.png", Image.new("LA", (8, 8), (0, 128)), (127, 127, 127)),
        ("palette.gif", palette_with_a_clear_colour(), (255, 255, 255)),
        ("cyan.jpg", Image.new("CMYK", (8, 8), (255, 0, 0, 0)), (0, 255, 255)),
        ("cyan.tif", Image.new("CMYK", (8, 8), (255, 0, 0, 0)), (0, 255, 255)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_odd_images_open_in_the_colours_that_a_viewer_shows(name, image, colour, tmp_path):
    image.save(tmp_path / name)
    opened = open_image(tmp_path / name)
    assert (opened.mode, opened.getpixel((4, 4))) == ("RGB", colour)


@pytest.mark.parametrize("mode", ["I", "F"])
def test_an_image_with_no_known_range_is_refused(mode, tmp_path):
    Image.new(mode, (8, 8), 90).save(tmp_path / "scan.tif")
    with pytest.raises(BadImage, match="Save it with 8 or 16 bits"):
        open_image(tmp_path / "scan.tif")


def test_an_image_is_turned_as_its_exif_tag_says(tmp_path):
    upright = Image.open(save_image(tmp_path / "upright.png"))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    assert np.array_equal(open_image(tmp_path / "turned.png"), upright)


def test_unexpected_files_are_passed_over_and_mentioned(tmp_path, said):
    save_class_folders(tmp_path, "ab", each=1)
    save_image(tmp_path / "b" / "deeper" / "1.JPG")
    for hidden in (".ipynb_checkpoints/0.png", "__MACOSX/a/0.png", "a/._0.png", "loose.png"):
        save_image(tmp_path / hidden)
    (tmp_path / "a" / "Thumbs.db").touch()
    (tmp_path / "a" / "again").symlink_to(tmp_path / "a")
    (tmp_path / "notes").mkdir()
    assert named(load(data_dir=tmp_path)) == [("0.png", "a"), ("0.png", "b"), ("1.JPG", "b")]
    for mention in ("image suffix: Thumbs.db", "in no class folder: loose.png", "with no images: notes"):
        assert mention in said.text


def test_broken_images_are_all_named_or_else_skipped_and_counted(tmp_path, said):
    save_class_folders(tmp_path, "ab")
    cut, text = save_image(tmp_path / "a" / "cut.jpg", size=(64, 64)), tmp_path / "b" / "page.jpg"
    cut.write_bytes(cut.read_bytes()[:-500])
    text.write_text("<html>Not found</html>")
    with pytest.raises(UsageError, match=r"(?s)cut.jpg: the file cannot be read.*page.jpg: the file is not an image"):
        load(data_dir=tmp_path)
    assert len(named(load(data_dir=tmp_path, skip_bad_rows=True))) == 6
    assert "Skipped 2 bad rows" in said.text


def test_images_are_checked_again_only_when_one_changes(tmp_path, monkeypatch):
    (path, _), *_ = save_class_folders(tmp_path)
    load(data_dir=tmp_path)
    with monkeypatch.context() as patched:
        patched.delattr(checking, "open_image")
        load(data_dir=tmp_path)
    path.write_bytes(b"")
    with pytest.raises(UsageError, match=re.escape(str(path))):
        load(data_dir=tmp_path)


LISTS = {
    "spaces.txt": "my cat.png tabby cat\nsub/b.png dog\n",
    "tabs.txt": "my cat.png\ttabby cat\n\nsub/b.png\tdog",
    "windows.txt": '\ufeffpath label\r\n"my cat.png"  tabby cat \r\nsub\\b.png dog\r\n',
    "commas.txt": "my cat.png,tabby cat\nsub/b.png, dog\n",
    "table.csv": "Id;File Name;Class\n1;my cat.png;tabby cat\n2;sub/b.png;dog\n",
    "rows.jsonl": '{"photo": "my cat.png", "kind": "tabby cat"}\n{"photo": "sub/b.png", "kind": "dog"}\n',
}


@pytest.fixture
def two_pictures(tmp_path):
    save_image(tmp_path / "my cat.png")
    save_image(tmp_path / "sub" / "b.png", seed=1)
    return tmp_path


@pytest.mark.parametrize("name", LISTS)
def test_every_form_of_list_gives_the_same_images(name, two_pictures):
    (two_pictures / name).write_bytes(LISTS[name].encode())
    assert named(load(train_file=two_pictures / name)) == [("my cat.png", "tabby cat"), ("b.png", "dog")]


def test_numbered_labels_go_in_numeric_order_or_take_a_class_files_names(two_pictures):
    (two_pictures / "train.txt").write_text("my cat.png 10\nsub/b.png 2\n")
    assert load(data_dir=two_pictures).class_names == ("2", "10")
    (two_pictures / "train.txt").write_text("my cat.png 1\nsub/b.png 0\n")
    (two_pictures / "classes.txt").write_text("dog\ncat\n")
    assert named(load(data_dir=two_pictures)) == [("my cat.png", "cat"), ("b.png", "dog")]


def test_a_lists_paths_start_from_data_dir_where_that_is_given(two_pictures, tmp_path_factory):
    listing = tmp_path_factory.mktemp("lists") / "train.txt"
    listing.write_text(LISTS["spaces.txt"])
    with pytest.raises(UsageError, match=r'such as "my cat.png", are not in .* Pass --data_dir'):
        load(train_file=listing)
    assert len(named(load(train_file=listing, data_dir=two_pictures))) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [("sub/b.png", 'line 3: "label" is missing'), ("gone.png dog", r"line 3: \S+gone.png does not exist")],
)
def test_a_bad_line_is_named(line, message, two_pictures):
    (two_pictures / "train.txt").write_text(f"{LISTS['spaces.txt']}{line}\n")
    with pytest.raises(UsageError, match=message):
        load(data_dir=two_pictures)


def test_validation_keeps_the_training_classes_numbers_and_refuses_others(tmp_path):
    save_class_folders(tmp_path / "train")
    save_class_folders(tmp_path / "val", "c", seed=1)
    assert load(data_dir=tmp_path).sets["validation"].targets.tolist() == [2, 2, 2]
    save_image(tmp_path / "val" / "zebra" / "0.png")
    with pytest.raises(UsageError, match=r'0.png: its label is "zebra", which is not a class in the training data'):
        load(data_dir=tmp_path)


def test_with_no_training_data_the_classes_are_the_models(tmp_path):
    save_class_folders(tmp_path, "ac", each=1)
    for flags in ({"validation_file": tmp_path}, {"data_dir": tmp_path, "trains": False}):
        assert load(("c", "b", "a"), **flags).sets["validation"].targets.tolist() == [2, 0]


def test_a_class_may_be_called_valid(tmp_path):
    save_class_folders(tmp_path, ["invalid", "valid"])
    assert load(data_dir=tmp_path).class_names == ("invalid", "valid")


def test_a_held_out_fraction_and_the_first_n_have_every_class(tmp_path):
    save_class_folders(tmp_path, each=10)
    sets = load(data_dir=tmp_path, validation_split_percentage=20).sets
    assert np.bincount(sets["validation"].targets).tolist() == [2, 2, 2]
    assert len({*sets["train"].paths, *sets["validation"].paths}) == 30 == len(sets["train"].paths) + 6
    assert load(data_dir=tmp_path, max_train_samples=6).sets["train"].targets.tolist() == [0, 1, 2, 0, 1, 2]


def test_leaked_and_unlabelled_sets_get_a_warning(tmp_path, said):
    save_class_folders(tmp_path / "train")
    save_class_folders(tmp_path / "valid", each=1)
    save_image(tmp_path / "test" / "0.png")
    assert list(load(data_dir=tmp_path).sets) == ["train", "validation"]
    assert "also has 3 images of the validation set" in said.text
    assert "so it is not scored" in said.text


def test_the_fingerprint_follows_content_and_augmentation_but_not_paths(tmp_path):
    def fingerprint(folder, **augmentation):
        corpus = load(data_dir=tmp_path / folder)
        return ImageDataset(corpus.sets["train"], "abc", PREPARED, Augmentation(**augmentation)).fingerprint

    save_class_folders(tmp_path / "here")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    assert fingerprint("here") == fingerprint("there") != fingerprint("here", flip_probability=0.1)
    save_image(tmp_path / "there" / "a" / "0.png", seed=9)
    os.utime(tmp_path / "there" / "a" / "0.png", (1, 1))
    assert fingerprint("here") != fingerprint("there")


def test_images_to_label_come_from_folders_globs_and_lists_in_order(two_pictures):
    (two_pictures / "list.csv").write_text("note,path\nfirst,sub/b.png\nsecond,my cat.png\n")
    given = [str(two_pictures / name) for name in ("list.csv", "sub", "*.png")]
    rows, dataset = images_to_label(given, DataOptions(), PREPARED)
    assert [row.fields.get("note") or Path(row.fields["path"]).name for row in rows] == [
        *("first", "second", "b.png", "my cat.png")
    ]
    assert [dataset[index][0].equal(dataset[2][0]) for index in range(4)] == [True, False, True, False]


def test_inspect_shows_the_samples_classes_and_sizes(capsys):
    assert cli.main(["inspect", "vision"]) == 0
    output = capsys.readouterr().out
    assert "Train: 48 images; smallest 64x64, median 64x64, largest 64x64" in output
    assert re.findall(r"(\w+) +6 +#", output) == ["circle", "square", "triangle"]
    assert cli.main(["inspect", "vision", "--json"]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["label"] for line in lines] == [Path(line["path"]).parent.name for line in lines]
    assert len(lines) == 48


@pytest.mark.parametrize(("label", "message"), [("n/a", "not a class in a list of numbers"), ("0 24 20", "several")])
def test_an_unexpected_label_among_a_lists_numbers_is_a_bad_row(label, message, tmp_path):
    save_image(tmp_path / "a.png")
    (tmp_path / "list.txt").write_text("a.png 0\na.png 1\n" * 10 + f"a.png {label}\n")
    with pytest.raises(UsageError, match=f"line 21.*{message}"):
        load(train_file=tmp_path / "list.txt")


def test_a_column_of_ids_is_not_taken_for_labels(tmp_path, said):
    save_class_folders(tmp_path / "train", classes="01")
    (tmp_path / "test.csv").write_text("id,path\n0,train/0/0.png\n1,train/0/1.png\n")
    assert list(load(train_file=tmp_path / "train", test_file=tmp_path / "test.csv").sets) == ["train"]
    assert "has no labels, so it is not scored" in said.text


def test_a_class_file_that_numbers_the_models_classes_otherwise_is_refused(tmp_path):
    save_image(tmp_path / "a.png")
    (tmp_path / "class.txt").write_text("c\nb\na\n")
    (tmp_path / "val.txt").write_text("a.png 0\na.png 2\n")
    with pytest.raises(UsageError, match="numbers the classes as c, b, a, but the model as a, b, c"):
        load("abc", trains=False, validation_file=tmp_path / "val.txt")


def augmented(folder, pixels, **flags):
    """200 draws of one image, as values from 0 to 1."""
    (folder / "a").mkdir(parents=True)
    Image.fromarray(pixels.astype(np.uint8)).save(folder / "a/0.png")
    save_image(folder / "b/0.png")
    plain = PREPARED | {"mean": [0, 0, 0], "std": [1, 1, 1], "input_size": (3, 64, 64)}
    dataset = ImageDataset(load(data_dir=folder).sets["train"], "ab", plain, Augmentation(**flags))
    random.seed(0)
    torch.manual_seed(0)
    return torch.stack([dataset[0][0] for _ in range(200)])


def test_min_crop_area_is_the_least_fraction_of_an_image_that_a_crop_covers(tmp_path):
    # Red grows from left to right and green from top to bottom, so their ranges are a crop's width and height.
    pixels = np.stack([*np.meshgrid(*[np.linspace(0, 255, 64)] * 2), np.zeros((64, 64))], axis=-1)
    draws = augmented(tmp_path, pixels, min_crop_area=0.25).flatten(2)
    areas = (draws.amax(dim=2) - draws.amin(dim=2))[:, :2].prod(dim=1)
    assert areas.min().item() == pytest.approx(0.25, abs=0.03)
    assert areas.max() > 0.9


def test_color_jitter_is_how_far_the_brightness_varies(tmp_path):
    # Contrast and saturation leave a grey image as it is.
    factors = augmented(tmp_path, np.full((64, 64, 3), 100), color_jitter=0.4).mean(dim=(1, 2, 3)) * 255 / 100
    assert [factors.min().item(), factors.max().item()] == pytest.approx([0.6, 1.4], abs=0.04)

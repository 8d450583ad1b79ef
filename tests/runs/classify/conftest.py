import pytest

from tests.support import classifiers
from tests.support.ranks import run_command
from tests.support.tickets import LEARNS, tickets, write_csv


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return classifiers.save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def trained(base, tmp_path_factory):
    """A finished run on two ranks, in `run`, beside its data. It reads a column that no guess would choose."""
    folder = tmp_path_factory.mktemp("tickets")
    statuses, output = run_command(
        2,
        *("classify", "--model_name_or_path", base, "--output_dir", folder / "run", *LEARNS),
        *("--train_file", write_csv(folder / "train.csv", tickets(48)), "--validation_split_percentage", 25),
        *("--test_file", write_csv(folder / "test.csv", tickets(11, start=100)), "--max_length", 16),
        *("--text_columns", "Customer Wrote", "--label_column", "Team"),
        *("--class_weights", "balanced", "--target_metric", "f1=0.9", "test_accuracy=0.9"),
    )
    assert statuses == [0, 0]
    (folder / "output.txt").write_text(output)
    return folder

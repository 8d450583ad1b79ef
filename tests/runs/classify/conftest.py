import csv

import pytest

from tests.support import classifiers
from tests.support.ranks import run_command

TEAMS = {"billing": "$$ 120", "bug": "?? xyz", "shipping": "## box"}
LEARNS = ["--learning_rate", 0.003, "--global_batch_size", 8, "--num_train_epochs", 4, "--bf16", "false"]


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def tickets(count, start=0):
    """The header, and rows whose team shows in their text. Half of them are for billing."""
    teams = [("billing", "bug", "billing", "shipping")[number % 4] for number in range(count)]
    rows = [[n, f"{TEAMS[team] * (1 + n % 3)} {n}", "note", team] for n, team in enumerate(teams, start)]
    return [["Ticket ID", "Customer Wrote", "text", "Team"], *rows]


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

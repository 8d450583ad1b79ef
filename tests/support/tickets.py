"""A table of support tickets that a tiny classifier can learn."""

import csv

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

"""transformers' names for the problem types. They are apart from problems.py because flags must not import torch."""

from typing import Literal

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]

"""transformers' names for what labels mean, which a model's config records. Flags use them, so torch is not needed."""

from typing import Literal

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]

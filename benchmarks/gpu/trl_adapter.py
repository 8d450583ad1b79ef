"""The one private name of TRL that the kit uses. Its rehearsal fails if that changes."""

from typing import Any

import trl


class PretokenisedDPOTrainer(trl.DPOTrainer):
    """Takes `prompt_ids`, `chosen_ids` and `rejected_ids`. DPOTrainer has no setting for that, as SFTTrainer has."""

    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset

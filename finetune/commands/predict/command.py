"""`finetune predict MODEL FILE`."""

from collections.abc import Sequence

from finetune.commands.predict.flags import USAGE, PredictJob
from finetune.flags import parsing


def main(argv: Sequence[str]) -> None:
    job = parsing.parse(PredictJob, parsing.name_positionals(argv, "model_name_or_path", "input_file"), prog=USAGE)
    # This takes seconds to import, which `--help` and a mistyped flag should not wait for.
    from finetune.commands.predict.run import predict

    predict(job)

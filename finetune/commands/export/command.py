"""`finetune export FOLDER`."""

from collections.abc import Sequence

from engines.distributed.launch import rank_info
from engines.errors import UsageError
from finetune.commands.export.flags import USAGE, ExportJob
from finetune.commands.export.uploading import export_to_hub
from finetune.flags import parsing


def main(argv: Sequence[str]) -> None:
    job = parsing.parse(ExportJob, parsing.name_positionals(argv, "model_name_or_path"), prog=USAGE)
    if rank_info().size > 1:
        raise UsageError("finetune export runs in one process. Start it without a launcher.")
    if job.hub.hub_model_id:
        export_to_hub(job)
        return
    # This takes seconds to import, which `--help` and a mistyped flag should not wait for.
    from finetune.commands.export.run import export

    export(job)
    print(f"The model is in {job.output_dir}")

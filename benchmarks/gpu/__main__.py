"""Packs the kit for a GPU machine with no network. There, run `bash benchmarks/gpu/run.sh FOLDER OUT_DIR [PARTS]`.

    python -m benchmarks.gpu pack [FOLDER] --data DIR

DIR holds dolly/train_3.json and glue/MRPC.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.gpu.folder import ROOT, KitFolder
from benchmarks.gpu.pack import pack
from engines.errors import UsageError


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["pack"])
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "gpu-kit", help="Default: gpu-kit.")
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--python", default="3.12", help="The GPU machine's Python. Default: %(default)s.")
    parser.add_argument("--cuda", default="13.0", help="Its torch.version.cuda. Default: %(default)s.")
    options = parser.parse_intermixed_args()
    try:
        size = pack(KitFolder(options.folder), options.data, options.python, options.cuda)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"{options.folder} holds {size / 1e6:.1f} MB, for Python {options.python} and CUDA {options.cuda}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())

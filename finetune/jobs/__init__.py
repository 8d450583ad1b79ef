"""Each job's flags. Nothing here imports torch, so that `--help` and a mistyped flag are answered at once."""

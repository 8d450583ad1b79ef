"""The job scripts and the `finetune` command: everything that deals with flags and with users' files."""

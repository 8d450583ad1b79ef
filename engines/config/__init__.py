"""Resolves the settings, a DeepSpeed config and the launcher's options into one `RunConfig`."""

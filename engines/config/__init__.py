"""From settings, a DeepSpeed JSON and the launcher's wishes to one agreed description of the run."""

"""From a run or a checkpoint to a folder that can be published."""

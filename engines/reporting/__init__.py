"""What a run tells its user: the metrics file, the display and trackers."""

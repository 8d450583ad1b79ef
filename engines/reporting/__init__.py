"""What a run reports to its user: metrics, the progress display, trackers, profiles and the HTML report."""

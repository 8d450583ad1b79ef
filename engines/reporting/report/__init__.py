"""report.html: one page that shows some runs, and needs nothing else."""

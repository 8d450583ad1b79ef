"""report.html: a self-contained page that shows one or more runs."""

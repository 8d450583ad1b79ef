"""Reading a corpus while the run trains: listing its files, wherever they are, and reading their rows."""

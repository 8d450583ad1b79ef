"""The jobs that users launch, and all that knows about flags and users' files."""

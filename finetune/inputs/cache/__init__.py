"""Tokenised examples on disk: built once, in parallel, and memory-mapped by every rank."""

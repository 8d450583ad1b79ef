"""Tokenised examples on disk: built once, in parallel, and read a row at a time by every rank."""

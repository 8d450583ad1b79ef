"""Benchmarks of ds-finetune. docs/performance.md has their results."""

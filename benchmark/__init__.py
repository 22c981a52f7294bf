"""Checks, then times, decodeops beside every installed peer. See docs/benchmarks.md."""

"""Checks, then times, decodeops beside a read-only floor and every installed peer. See docs/benchmarks.md."""

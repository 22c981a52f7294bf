"""Whole-model measurements: a decode step beside vLLM's, where its time goes, and speculation."""

"""The library's own decoder: a decode step, where its time goes, and speculation."""

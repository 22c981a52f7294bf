"""Typed wrappers of `torch.ops.decodeops`. Importing a family registers its fakes and CPU references."""

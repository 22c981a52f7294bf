"""What the tests share: the back ends, the registry of ops, and ways to lay tensors out."""

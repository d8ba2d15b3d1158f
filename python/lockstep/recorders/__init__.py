"""One recorder for each kind of engine. They copy tensors out, and judge nothing."""

"""Stands in for SGLang's compiled kernels, whose names it imports even where it calls none."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **_named):
        raise NotImplementedError(f"the tests have no sgl_kernel.{name}")

    return missing

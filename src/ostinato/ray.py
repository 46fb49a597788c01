"""Runs a model on the Ray cluster that the caller has started or connected to. It needs the `ray` extra."""

try:
    from ostinato._ray.data import infer
    from ostinato._ray.serving import deployment
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. ostinato.ray needs ostinato's `ray` extra.", name=error.name) from error

__all__ = ["deployment", "infer"]

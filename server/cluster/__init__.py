"""The server on Ray Serve. `build` is the public interface, and every module below this one is internal."""

from typing import Any

__all__ = ["build"]


def build(args: dict[str, Any]) -> Any:
    """Return a Ray Serve application: HTTP front ends and their replicas. docs/cluster.md lists the arguments."""
    from precast.server.cluster.on_ray.application import from_arguments

    return from_arguments(args)

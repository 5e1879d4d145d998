"""Keeps a local cluster to this machine, where Ray has no setting that does. Tests watch its sockets and calls."""

import os
import secrets
from typing import Any


def confine_environment() -> None:
    """Set Ray's variables for a private cluster. Call this before Ray is imported."""
    # Or Ray swaps 127.0.0.1 for the outward address.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Whoever reaches Ray's ports can run code, and other users of this machine reach loopback.
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)


def leave_out_dashboard() -> None:
    """Keep the dashboard's process from starting. Ray runs it even when it is off, and it asks cloud metadata hosts."""
    from ray._private.node import Node

    setattr(Node, "start_api_server", lambda *_, **__: None)  # noqa: B010


def keep_replica_on_loopback() -> None:
    """Bind to loopback the gRPC port that Serve opens, on every interface, after a replica's constructor."""
    from ray.serve._private import replica

    add_port = getattr(replica, "add_port_to_grpc_server")  # noqa: B009

    def add_on_loopback(server: Any, address: str) -> Any:
        return add_port(server, f"127.0.0.1:{address.rpartition(':')[2]}")

    setattr(replica, "add_port_to_grpc_server", add_on_loopback)  # noqa: B010

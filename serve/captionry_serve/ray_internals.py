"""Every private API, resource name and tuning variable of Ray that the server uses. Review it when upgrading Ray."""

from typing import Any

import ray
from ray import serve
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica

from captionry_serve.limits import MAX_REQUEST_BYTES
from captionry_serve.settings import is_loopback

# An actor that requests these resources runs on the head node.
HEAD_NODE_RESOURCES = {"node:__internal_head__": 0.001}

# Installs the upload limits in Serve's HTTP proxies.
PROXY_ENVIRONMENT = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "captionry_serve.limits.for_proxy"}

# Reduces Serve's overhead per request. It is unsafe on a shared cluster, where an application may block the event loop.
LOW_OVERHEAD_ENVIRONMENT = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",  # costs half as much as Ray's actor calls
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2 * MAX_REQUEST_BYTES),  # the default is 4 MiB
    "RAY_max_direct_call_object_size": str(2**22),  # larger arguments go through the object store
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
}


def get_http_address() -> tuple[str, int]:
    """Return the host and port of the cluster's proxies. The first call to `serve.start` on the cluster sets them."""
    client = serve.context._get_global_client()
    assert client
    return client.http_config.host or "127.0.0.1", client.http_config.port


def restrict_grpc_to_loopback() -> None:
    """On a node whose address is loopback, make this replica's gRPC server bind that address only.

    Call it from a deployment's constructor. Afterwards Serve binds `[::]:0`, for which it has no setting. Its clients
    connect to the node's address.
    """
    if not ray.is_initialized():
        return
    node_address = ray.util.get_node_ip_address()
    if not is_loopback(node_address):
        return
    host = f"[{node_address}]" if ":" in node_address else node_address

    def add_loopback_port(server: Any, address: str) -> int:
        port = address.rpartition(":")[2]
        return add_port_to_grpc_server(server, f"{host}:{port}")

    replica.add_port_to_grpc_server = add_loopback_port

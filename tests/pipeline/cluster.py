"""A Ray cluster of two nodes that listens on the loopback address and contacts no other."""

import contextlib
import secrets
import tempfile

import pytest

LOOPBACK = "127.0.0.1"

ENVIRONMENT = {
    # Without this, every process finds its own address by connecting a socket to a public DNS
    # server, and does so even when it was told to use the loopback address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # a stray call must not start a cluster with Ray's defaults
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # other tests' memory must not get actors killed
    "RAY_prestart_worker_first_driver": "0",
}


@contextlib.contextmanager
def two_nodes():
    """Connect to a head node with the resource "near", and a second with the resource "far"."""
    # A short path, because Ray puts sockets under it.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/tmp") as folder:
        # With a token of its own, Ray neither reads nor writes one in the home directory.
        private = {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex()}
        for name, value in (ENVIRONMENT | private).items():
            patch.setenv(name, value)

        import ray
        from ray._private import node, ray_constants, resource_and_label_spec
        from ray.cluster_utils import Cluster

        # These patches fail if Ray renames a target, so an upgrade cannot quietly undo them.
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)  # read at import
        # With the dashboard and usage reports both off, Ray still starts the dashboard's process,
        # which asks three clouds' metadata servers where it is and reports that reports are off.
        patch.setattr(node.Node, "start_api_server", lambda *args, **options: None)
        # Detecting a TPU leads to a metadata server too.
        patch.setattr(
            resource_and_label_spec.ResourceAndLabelSpec,
            "_get_current_node_accelerator",
            staticmethod(lambda *args: (None, 0)),
        )

        cluster = Cluster()
        try:
            for resource in ("near", "far"):
                cluster.add_node(
                    node_ip_address=LOOPBACK,
                    include_dashboard=False,
                    include_log_monitor=False,
                    no_monitor=True,
                    num_cpus=0,
                    resources={resource: 4},
                    object_store_memory=80 << 20,
                )
            ray.init(cluster.address, _node_ip_address=LOOPBACK, log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()

"""Runs a Ray cluster of two single-core nodes on loopback.

Prints the cluster's address and the PID of the worker node's raylet. A line on stdin kills the worker node, and EOF
shuts down the cluster.
"""

import sys

from ray.cluster_utils import Cluster

cluster = Cluster(initialize_head=True, head_node_args={"include_dashboard": False})
worker_node = cluster.add_node()
print(cluster.address, worker_node.all_processes["raylet"][0].process.pid, flush=True)
try:
    if sys.stdin.readline():
        cluster.remove_node(worker_node, allow_graceful=False)
        sys.stdin.read()
finally:
    cluster.shutdown()

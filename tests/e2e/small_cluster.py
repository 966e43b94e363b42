"""Real Ray nodes on loopback. Each line of input is a node's arguments; the first is the head."""

import json
import sys

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    cluster = Cluster()
    try:
        for line in sys.stdin:
            cluster.add_node(object_store_memory=2**27, include_dashboard=False, **json.loads(line))
            print(cluster.address, flush=True)
    finally:
        cluster.shutdown()

"""Cluster files in which one thing takes time, so that a prediction can be worked out by hand."""

import json
from pathlib import Path

from harness import Autopar

ENDLESS = 1e24
RATES = [f"{work}_{kind}" for work in ("products", "attention") for kind in ("f32", "tf32", "bf16")]


def cluster_file(autopar: Autopar, **fields: object) -> Path:
    free = dict.fromkeys([*RATES, "kernels", "link", "network_bytes_per_second"], ENDLESS)
    free |= {"base": "h100", "network_seconds": 0, "launch_seconds": 0, "contention": 0}
    return autopar.write(json.dumps(free | fields), "cluster.json")

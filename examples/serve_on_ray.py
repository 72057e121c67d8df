"""The server on several machines. Ray Serve starts the replicas, restarts them and routes between them.

On a cluster whose machines all have `pip install "mmdecode[serve]" "ray[serve]"`, run this in the folder of this file:

    MMDECODE_API_KEY=... serve run --working-dir . serve_on_ray:build replicas=4 gpus=1
"""

import os
from collections.abc import Mapping

from fastapi import FastAPI
from ray import serve

from mmdecode.server import ServerConfig, create_app

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def build(arguments: Mapping[str, str]) -> serve.Application:
    """Takes `model`, `replicas`, and each replica's `cpus` and `gpus`."""
    model = arguments.get("model", MODEL)
    config = ServerConfig(name=model, api_key=os.environ["MMDECODE_API_KEY"], presets={"verified": "verify"})

    def load_app() -> FastAPI:
        """This runs in each replica, which then has an engine of its own."""
        import mmdecode as mm

        return create_app(mm.load(model), config)

    deployment = serve.deployment(
        serve.ingress(load_app)(),
        name="mmdecode",
        num_replicas=int(arguments.get("replicas", 2)),
        ray_actor_options={"num_cpus": float(arguments.get("cpus", 4)), "num_gpus": float(arguments.get("gpus", 0))},
        # Ray's default of 5 would never fill a batch. Past this, requests wait in Ray for whichever replica is free.
        max_ongoing_requests=2 * config.batch_size,
        max_queued_requests=config.max_queue,
        graceful_shutdown_timeout_s=config.drain_seconds,
    )
    return deployment.bind()

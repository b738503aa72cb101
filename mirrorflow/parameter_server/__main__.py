"""`python -m mirrorflow.parameter_server` serves as the ps or worker task that TF_CONFIG names."""

import os
import signal
import sys

import tensorflow as tf

from mirrorflow._tf import remote
from mirrorflow.cluster import description
from mirrorflow.cluster.health.limits import Limits
from mirrorflow.cluster.server import Server
from mirrorflow.errors import ClusterError
from mirrorflow.parameter_server import tasks
from mirrorflow.parameter_server.health import ending


def serve() -> None:
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, ending.end)
    jobs, job, index = description.read_tf_config(os.environ.get("TF_CONFIG", "").strip() or "{}")
    cluster = tasks.Tasks.known_to_a_task(jobs, "TF_CONFIG")
    own, patience = cluster.find(job, index), Limits.from_environment().timeout
    chief = {"chief": [str(cluster.chief)]} if cluster.chief else {}
    spec = tf.train.ClusterSpec({**cluster.as_jobs(cluster.all), **chief})
    server = Server(spec, own.job, own.index, "grpc", remote.without_spinning())
    server.start()
    print(f"mirrorflow: {own.name} serves on port {own.address.port}.", file=sys.stderr)
    ending.serve_until_ended(own, patience)


if __name__ == "__main__":
    try:
        serve()
    except ClusterError as error:
        print(f"mirrorflow: {error}", file=sys.stderr)
        sys.exit(2)

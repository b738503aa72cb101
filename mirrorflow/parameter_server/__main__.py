"""`python -m mirrorflow.parameter_server` serves as the ps or worker task that TF_CONFIG names."""

import os
import signal
import sys

import tensorflow as tf

from mirrorflow.cluster import addresses, description
from mirrorflow.errors import ClusterError
from mirrorflow.parameter_server import tasks


def serve() -> None:
    jobs, job, index = description.read_tf_config(os.environ.get("TF_CONFIG", "{}"))
    cluster = tasks.Tasks.from_jobs(jobs, "TF_CONFIG")
    own = cluster.find(job, index)
    addresses.before_server(own.address.port, own.name)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python cannot interrupt `join`.
    spec = tf.train.ClusterSpec(cluster.as_jobs(cluster.all))
    tf.distribute.Server(spec, job_name=own.job, task_index=own.index, protocol="grpc").join()


if __name__ == "__main__":
    try:
        serve()
    except ClusterError as error:
        print(f"mirrorflow: {error}", file=sys.stderr)
        sys.exit(2)

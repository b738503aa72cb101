"""Real worker processes that run one test's function after another, to share their start-up."""

import os
import subprocess
import sys
import traceback
from multiprocessing import connection

import cloudpickle

from tests import hardware
from tests.support import PYTHONPATH

PATIENCE = 300


class Pool:
    """Started by `mirrorflow run`. Each worker has `devices` logical CPUs, or GPUs."""

    def __init__(self, workers, devices, folder, flags=(), gpus=None):
        self._gpus = gpus or workers * devices
        self._flags = flags or ["-n", workers]
        self.workers, self.devices, self.replicas = workers, devices, workers * devices
        self._folder = folder
        self._launcher = None

    def _start(self):
        cards = hardware.cards(self._gpus)
        address = str(self._folder / "socket")
        command = ["-m", "mirrorflow", "run", *self._flags, __file__, address, self.devices]
        with connection.Listener(address, backlog=8) as listener, self._log().open("w") as log:
            self._launcher = subprocess.Popen(
                [sys.executable, *map(str, command)],
                stdout=log,
                stderr=log,
                env={**os.environ, **cards, "PYTHONPATH": PYTHONPATH},
            )
            listener._listener._socket.settimeout(PATIENCE)
            links = [listener.accept() for _ in range(self.workers)]
        self._links = sorted(links, key=self._receive)

    def _log(self):
        return self._folder / "log"

    def _receive(self, link):
        assert link.poll(PATIENCE), self._log().read_text()[-4000:]
        return cloudpickle.loads(link.recv_bytes())

    def run(self, work, transport="mpi"):
        """Each worker's `work(strategy)`, in rank order. After a failure, the workers are new."""
        if self._launcher is None:
            self._start()
        try:
            for link in self._links:
                link.send_bytes(cloudpickle.dumps((work, transport)))
            results = {}
            while len(results) < self.workers:
                waiting = [link for link in self._links if link not in results]
                for link in connection.wait(waiting, PATIENCE) or waiting:
                    results[link], failure = self._receive(link)
                    assert not failure, f"Worker {self._links.index(link)}: {failure}"
        except BaseException:
            print(self._log().read_text()[-4000:])
            self._launcher.terminate()
            self._launcher.wait()
            self._launcher = None
            raise
        return [results[link] for link in self._links]

    def close(self):
        if self._launcher is not None:
            for link in self._links:
                link.close()
            assert self._launcher.wait(PATIENCE) == 0, self._log().read_text()[-4000:]


def serve(address, devices):
    import tensorflow as tf

    import mirrorflow

    def new_strategy():
        if '"ps"' not in os.environ["TF_CONFIG"]:
            return mirrorflow.MultiWorkerMirroredStrategy()
        resolver = mirrorflow.cluster_resolver.TFConfigClusterResolver()
        partitioner = mirrorflow.experimental.partitioners.FixedShardsPartitioner(3)
        return mirrorflow.ParameterServerStrategy(resolver, partitioner)

    mirrorflow.testing.logical_cpus(int(devices))
    hardware.avoid_simulated_xla()
    with connection.Client(address) as link:
        rank = new_strategy().cluster_resolver.task_id
        link.send_bytes(cloudpickle.dumps(rank))
        while True:
            try:
                work, os.environ["MIRRORFLOW_TRANSPORT"] = cloudpickle.loads(link.recv_bytes())
            except EOFError:
                return
            try:
                reply = cloudpickle.dumps((work(new_strategy()), None))
            except BaseException:
                reply = cloudpickle.dumps((None, traceback.format_exc()))
            link.send_bytes(reply)
            tf.random.set_seed(None)


if __name__ == "__main__":
    serve(*sys.argv[1:])

"""`spawn` in a real Jupyter kernel."""

import contextlib
import os
import re
import textwrap

import nbclient
import nbformat
import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from tests.launch.support import PATIENCE, assert_gone, wait_until
from tests.support import PYTHONPATH, ROOT

EXAMPLE = ROOT / "examples/notebook.ipynb"


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # ipykernel would act otherwise than for a user.
    for name in "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "TMPDIR":
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))


class Cell:
    def __init__(self, client, source):
        self._client, self._id = client, client.execute(textwrap.dedent(source))
        self.stdout = self.stderr = self.error = ""
        self._has_ended = False

    def _read(self):
        message = self._client.get_iopub_msg(timeout=PATIENCE)
        if message["parent_header"].get("msg_id") == self._id:
            match message["content"]:
                case {"name": "stdout" | "stderr" as name, "text": text}:
                    setattr(self, name, getattr(self, name) + text)
                case {"traceback": lines}:
                    self.error = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(lines))
                case {"execution_state": "idle"}:
                    self._has_ended = True

    def until(self, pattern):
        """Reads what the cell shows while it runs."""
        while not re.search(pattern, self.stdout + self.stderr):
            assert not self._has_ended, self.stdout + self.stderr + self.error
            self._read()
        return self

    def ended(self):
        while not self._has_ended:
            self._read()
        return self

    def succeeded(self):
        assert not self.ended().error, self.stderr + self.error
        return self


class Kernel:
    def __init__(self, folder):
        self.manager, self._client = start_new_kernel(PATIENCE, cwd=str(folder))
        self("import mirrorflow; mirrorflow.spawn").succeeded()

    def __call__(self, source):
        return Cell(self._client, source)

    def descendants(self):
        return [one.pid for one in psutil.Process(self.manager.provisioner.pid).children(True)]

    def close(self):
        self._client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(tmp_path):
    with contextlib.closing(Kernel(tmp_path)) as started:
        yield started


def test_live_output_an_exception_and_an_interrupt(kernel, tmp_path):
    (tmp_path / "beside.py").write_text("LABEL = 'step'")
    kernel("""
        import os, time
        import beside

        class OwnError(Exception):
            pass

        def work():
            print(f"\\r{beside.LABEL} 1/2", end="")
            while not os.path.exists("seen"):
                time.sleep(0.01)
            print(f"\\r{beside.LABEL} 2/2")
            return 42

        def fail():
            raise OwnError("from a cell")  # This very line.
    """).succeeded()
    cell = kernel("print(mirrorflow.spawn(work))").until("step 1/2")
    (tmp_path / "seen").touch()
    assert (cell.succeeded().stdout, cell.stderr) == ("\rstep 1/2\rstep 2/2\n42\n", "")

    error = kernel("mirrorflow.spawn(fail)").ended().error
    assert re.search(r"(?s)OwnError: from a cell\nRaised on worker \d.*# This very line", error)

    (tmp_path / "seen").unlink()
    cell = kernel("mirrorflow.spawn(work)").until("step 1/2")
    assert len(kernel.descendants()) > 2
    kernel.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in cell.ended().error
    assert not kernel.descendants()


TRAINING = """
    import os, time
    import numpy as np
    import tensorflow as tf
    from tensorflow import keras

    x = np.random.default_rng(0).random((40, 4), "float32")

    @tf.function
    def bounded(value):
        if tf.reduce_max(value) > 0.5:  # Only AutoGraph can trace this.
            value = value / 2
        return value

    @keras.utils.register_keras_serializable("notebook")
    class Bounded(keras.layers.Layer):
        def call(self, value):
            return bounded(value)

    class Pause(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            while batch == 3 and os.path.exists("pause"):
                time.sleep(0.01)

    def train(directory):
        strategy = mirrorflow.MultiWorkerMirroredStrategy()
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), Bounded()])
            model.compile("adam", "mse")
        dataset = tf.data.Dataset.from_tensor_slices(x).map(lambda row: (row, row)).batch(4)
        callbacks = [Pause(), mirrorflow.keras.Resume(directory)]
        model.fit(dataset, epochs=2, shuffle=False, callbacks=callbacks)
        if strategy.extended.should_checkpoint:
            model.save("model.keras")
        return model

    bounded(x)  # TensorFlow runs here too, and the function has a trace.
"""


@pytest.mark.sampled(0)
def test_an_interrupted_fit_saves_and_carries_on(kernel, tmp_path):
    kernel(TRAINING).succeeded()
    (tmp_path / "pause").touch()
    cell = kernel("mirrorflow.spawn(train, args=('stopped',))").until(r"\r\S* ?[123]/10")
    kernel.manager.interrupt_kernel()
    cell.until("Saving after this step")
    (tmp_path / "pause").unlink()
    assert "KeyboardInterrupt" in cell.ended().error
    assert "got SIGINT. Saved step" in cell.stderr
    assert not kernel.descendants()

    cell = kernel("resumed = mirrorflow.spawn(train, args=('stopped',))").succeeded()
    assert "Resuming from" in cell.stderr
    cell = kernel("whole = mirrorflow.spawn(train, args=('whole',))").succeeded()
    assert cell.stdout.count("Epoch 2/2") == 1
    assert cell.stdout.count("\n") == 4  # Each epoch's bar stays on one line.
    assert not [line for line in cell.stderr.splitlines() if not line.startswith("mirrorflow: ")]
    kernel("""
        np.testing.assert_array_equal(resumed(x), whole(x))
        np.testing.assert_array_equal(keras.models.load_model("model.keras")(x), whole(x))
        assert type(whole.layers[-1]) is Bounded
    """).succeeded()


@pytest.mark.sampled(0)
@pytest.mark.parametrize("ending", ["two interrupts", "restart", "kill"])
def test_workers_that_ignore_signals_do_not_outlast(kernel, tmp_path, ending):
    cell = kernel("""
        import os, signal, time

        def stubborn():
            for number in signal.SIGINT, signal.SIGTERM:
                signal.signal(number, signal.SIG_IGN)
            open(f"ready{os.getpid()}", "w").close()
            time.sleep(1000)

        mirrorflow.spawn(stubborn)
    """)
    wait_until(lambda: len([*tmp_path.glob("ready*")]) == 2)
    processes = kernel.descendants()
    if ending == "restart":
        kernel.manager.restart_kernel()
    elif ending == "kill":
        os.kill(kernel.manager.provisioner.pid, 9)
    else:
        kernel.manager.interrupt_kernel()
        cell.until("Interrupt again")
        kernel.manager.interrupt_kernel()
        assert "KeyboardInterrupt" in cell.ended().error
    assert_gone(processes)
    wait_until(lambda: not [*tmp_path.glob("TMPDIR/mirrorflow-*")])


def test_the_example_stores_no_outputs():
    notebook = nbformat.read(EXAMPLE, 4)
    nbformat.validate(notebook)
    assert not [cell for cell in notebook.cells if cell.get("outputs")]


@pytest.mark.sampled(0)
def test_the_example_learns_digits(tmp_path):
    notebook = nbclient.execute(nbformat.read(EXAMPLE, 4), cwd=str(tmp_path), timeout=400)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    assert text.count("Training on 2 replicas") == text.count("Epoch 10/10") == 1
    assert float(re.search(r"Test accuracy: ([\d.]+)%", text)[1]) > 85

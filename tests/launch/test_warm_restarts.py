"""Most of these scripts import a stand-in for TensorFlow, which notes what its import saw."""

import os
import signal
import sys
import textwrap

import psutil
import pytest

from mirrorflow.launch.spares import forecast
from tests.launch.spares import ONE, Jobs, waiting_spares
from tests.launch.support import assert_gone, state, wait_until
from tests.support import PYTHONPATH


@pytest.fixture
def jobs(launch):
    return Jobs(launch)


PROGRAMS = {
    "script": ("job/train.py", ["job/train.py"]),
    "module": ("job/train.py", ["-m", "job.train"]),
    "directory": ("job/__main__.py", ["job"]),
}


@pytest.mark.parametrize("kind", PROGRAMS)
@pytest.mark.sampled(1)
def test_a_warm_worker_is_like_a_plain_one(jobs, kind):
    source = """
    import atexit, multiprocessing, traceback
    hidden = "tensorflow" not in sys.modules and "SET_BY_IMPORT" not in os.environ
    import tensorflow, base64
    if __name__ == "__main__":
        child = multiprocessing.get_context("spawn").Process(target=wait_for, args=[home])
        child.start()
        child.join()
        threads = map(int, os.listdir("/proc/self/task"))
        descriptors = [0, 1, 2, launcher, int(os.environ["PMI_FD"])]
        ours = ("MIRRORFLOW_JOB", "MIRRORFLOW_R", "MIRRORFLOW_STATE", "TF_CONFIG")
        ours += ("MIRRORFLOW_ATTEMPT",)
        report(
            is_warm=tensorflow.is_warm,
            main=[__file__, __package__, sys.argv, sys.orig_argv, sys.path, base64.__file__],
            imports=[hidden, tensorflow.saw, child.exitcode],
            stack=traceback.format_stack(),
            signals=[str(signal.getsignal(number)) for number in (1, 2, 3, 10, 13, 15, 17)],
            mask=[*signal.pthread_sigmask(signal.SIG_BLOCK, [])],
            cores=[sorted(os.sched_getaffinity(thread)) for thread in threads],
            inherited=[*map(os.get_inheritable, descriptors), len(os.listdir("/proc/self/fd"))],
            streams=[sys.stdout.seekable(), sys.stdout.write_through, sys.stdin.read()],
            group=os.getpgid(0) not in (os.getpid(), os.getpgid(os.getppid())),
            variables={
                name: name.startswith(ours) or name.endswith("_FD") or hash(value)
                for name, value in os.environ.items() if not name.startswith(ours[2])
            },
        )
        fail_until(1)
        atexit.register(print, "at exit")
    """
    file, program = PROGRAMS[kind]
    jobs.write("base64.py" if kind == "module" else "job/base64.py", "")
    options = {"file": file, "program": [*program, "--x", "a b"], "env": {"PYTHONHASHSEED": "1"}}
    job = jobs(source, "-n 2 --transport mpi --max-restarts 1", **options).succeeded()
    warm = [jobs.report(1, rank) for rank in range(2)]
    assert job.lines.count("[1] at exit") == 1

    jobs(source.replace("fail_until(1)", "fail_until(0)"), "-n 2 --transport mpi", **options).wait()
    for rank, facts in enumerate(warm):
        assert facts == jobs.report(0, rank) | {"is_warm": True}
        assert facts["imports"][0]


@pytest.mark.parametrize(
    ("ending", "code", "said"),
    [
        ("1 / 0", 1, "after it raised ZeroDivisionError: division by zero."),
        ("sys.exit('enough')", 1, "after it gave up: enough."),
        ("sys.exit(7)", 7, "exited with code 7."),
        ("signal.raise_signal(signal.SIGINT)", 130, "and then was killed by SIGINT."),
    ],
)
@pytest.mark.sampled(2)
def test_a_warm_worker_ends_like_a_plain_one(jobs, ending, code, said):
    source = f"""
    from mirrorflow.cluster import departure
    import tensorflow
    fail_until(1)
    assert tensorflow.is_warm
    departure.on_end(lambda _: None)
    {ending}
    """
    job = jobs(source)
    assert job.wait() == code
    assert job.errors.splitlines()[-1].endswith(said)
    assert "spares" not in job.errors.replace(str(jobs.home), "")


def test_what_the_script_sets_before_its_imports_holds(jobs):
    source = """
    import importlib.util, logging.config, random, warnings
    assert importlib.util.find_spec("tensorflow").origin.endswith("__init__.py")
    os.environ["SETTING"] = "first"
    import numeric
    os.environ["SETTING"] = f"rank {rank}"
    sys.path.insert(0, "/nowhere")
    os.chdir(here)
    random.seed(1)
    if rank:
        warnings.simplefilter("ignore")
        handlers = {"own": {"class": "logging.StreamHandler"}}
        root = {"handlers": ["own"]}
        logging.config.dictConfig({"version": 1, "handlers": handlers, "root": root})
    assert "tensorflow" not in sys.modules
    print("before")
    from tensorflow.python import __name__ as _
    import tensorflow
    tensorflow.log.warning("a record")
    report(is_warm=tensorflow.is_warm, saw=tensorflow.saw, drawn=random.random())
    fail_until(2)
    """
    job = jobs(source, "-n 2 --max-restarts 2").succeeded()
    for rank in range(2):
        cold = jobs.report(0, rank)
        assert cold["saw"][:2] == [f"rank {rank}", "first"]
        assert jobs.report(1, rank) == jobs.report(2, rank) == cold | {"is_warm": True}
        own = [line for line in job.output.decode().splitlines() if line.startswith(f"[{rank}]")]
        assert own == [f"[{rank}] before", f"[{rank}] imported"] * 3
        assert job.errors.count(f"[{rank}] a banner") == 3
        assert job.errors.count(f"[{rank}] a record") == 3
    warned = [line[:3] for line in job.errors.splitlines() if "UserWarning: a warning" in line]
    assert warned == ["[0]"] * 3


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("sys.path.append(str(attempt))", "`sys.path`"),
        (
            "if attempt: sys.modules['numeric'] = type(sys)('n'); sys.modules['numeric'].saw = 1",
            "mod",
        ),
        ("os.environ['SETTING'] = str(attempt)", "SETTING"),
    ],
)
@pytest.mark.sampled(1)
def test_a_script_that_sets_something_else_starts_over_and_says_so(jobs, setting, named):
    source = f"""
    print("top", attempt, os.environ.get("SETTING"))
    {setting}
    import tensorflow
    report(is_warm=tensorflow.is_warm, saw=tensorflow.saw[0] == os.environ.get("SETTING"))
    fail_until(1)
    """
    job = jobs(source).succeeded()
    assert jobs.report(1) == {"is_warm": False, "saw": True}
    assert job.lines.count("[0] top 1 None") == 2
    assert f"[0] mirrorflow: Cannot restart warm: the script has set {named}" in job.errors


def test_spares_are_given_up_for_a_script_that_they_never_suit(jobs):
    source = """
    os.environ["SETTING"] = str(attempt)
    import tensorflow
    fail_until(2)
    if attempt == 2:
        take_a_step()
        sys.exit(3)
    """
    job = jobs(source, "-n 1 --max-restarts 5").succeeded()
    assert job.errors.count("Cannot restart warm") == 2
    assert "restart 3 of 5" in job.errors


def test_a_script_that_has_started_mpi_is_not_run_twice(jobs):
    source = """
    from mpi4py import MPI
    os.environ["SETTING"] = str(attempt)
    import tensorflow
    fail_until(1)
    """
    job = jobs(source, "-n 1 --max-restarts 2 --transport mpi").succeeded()
    assert "has started MPI, so it cannot start over. Pass --cold-restarts." in job.errors
    assert "restart 2 of 2" in job.errors


def test_a_script_whose_forked_child_imports_first_restarts_cold(jobs):
    source = """
    if not os.fork():
        os.environ["SETTING"] = "the child's"
        import tensorflow
        os._exit(tensorflow.saw[0] != "the child's")
    assert not os.wait()[1]
    import tensorflow
    report(is_warm=tensorflow.is_warm)
    take_a_step()
    sys.exit(3 * (not attempt))
    """
    jobs(source).succeeded()
    assert not jobs.report(1)["is_warm"]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("call", ["putenv('SETTING', 'on')", "unsetenv('OTHER')"])
def test_a_script_that_bypasses_os_environ_restarts_cold(jobs, call):
    source = f"""
    os.{call}
    import tensorflow
    report(is_warm=tensorflow.is_warm)
    take_a_step()
    sys.exit(3 * (not attempt))
    """
    jobs(source, env={"OTHER": "1"}).succeeded()
    assert not jobs.report(1)["is_warm"]


def test_a_spare_with_other_gpus_than_its_worker_is_not_used(jobs):
    source = """
    import tensorflow
    report(is_warm=tensorflow.is_warm, gpus=[os.environ["CUDA_VISIBLE_DEVICES"], tensorflow.gpus])
    if attempt < 2:
        rank = (rank - 1) % 3  # Worker 1 fails.
        fail_until(2)
    """
    env = {"CUDA_VISIBLE_DEVICES": "0,1,2", "OMP_NUM_THREADS": "1"}
    env |= {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "2"}
    job = jobs(source, "-n 2:3 --max-restarts 2", env=env).succeeded()
    assert jobs.report(2, 0) == {"is_warm": True, "gpus": ["0", "0"]}
    assert jobs.report(2, 1)["gpus"] == ["2", "2"]
    assert "Cannot restart warm" not in job.errors


WAITS = """
signal.signal(signal.SIGUSR1, lambda *_: (home / "signalled").touch())
print("running", attempt)
import tensorflow
report(is_warm=tensorflow.is_warm, pid=os.getpid())
fail_until(1, "importing*")
"""


def test_a_spare_sleeps_and_is_spared_the_attempts_signals(jobs):
    (jobs.home / "hold").touch()
    job = jobs(WAITS, env={"MIRRORFLOW_SECRET": "only for launchers"})
    [spare] = jobs.spares(1)
    assert "MIRRORFLOW_SECRET" not in psutil.Process(spare).environ()
    wait_until(lambda: state(spare) == "S")
    job.process.send_signal(signal.SIGUSR1)
    wait_until((jobs.home / "signalled").exists)
    assert job.lines == ["[0] imported", "[0] running 0"]
    (jobs.home / "hold").unlink()
    job.succeeded()
    assert jobs.report(1) == {"is_warm": True, "pid": spare}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_spares_end_with_the_launcher(jobs, number):
    for name in "hold", "slow":
        (jobs.home / name).touch()
    job = jobs(WAITS, "-n 2 --max-restarts 1")
    spares = jobs.spares(2, "importing")
    job.process.send_signal(number)
    job.wait()
    assert_gone(spares)


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_spare_that_is_still_importing_takes_its_place(jobs, is_broken):
    (jobs.home / "slow").touch()
    job = jobs(WAITS)
    [spare] = jobs.spares(1, "importing")
    wait_until(lambda: "Restarting" in job.errors)
    if is_broken:
        (jobs.home / "broken").touch()
    (jobs.home / "slow").unlink()
    job.succeeded()
    assert jobs.report(1)["is_warm"] != is_broken
    assert is_broken or jobs.report(1)["pid"] == spare
    assert job.lines.count("[0] running 1") == 1


@pytest.mark.parametrize(("how", "said"), [("killed", "imported"), ("broken", "RuntimeError: no")])
def test_a_spare_that_has_ended_is_replaced_by_a_cold_start(jobs, how, said):
    for name in "hold", how:
        (jobs.home / name).touch()
    job = jobs(WAITS)
    [spare] = jobs.spares(1, "importing")
    if how == "killed":
        os.kill(jobs.spares(1)[0], signal.SIGKILL)
    assert_gone([spare])
    wait_until(lambda: not psutil.pid_exists(spare) or psutil.Process(spare).num_threads() == 1)
    (jobs.home / "hold").unlink()
    assert f"[0] mirrorflow: The spare said: {said}" in job.succeeded().errors
    assert not jobs.report(1)["is_warm"]


def test_spares_come_after_a_delay_if_no_step_is_reported(jobs):
    source = "take_a_step = lambda: None" + WAITS
    jobs(source, constants={"starter.SPARE_DELAY_SECONDS": 0}).succeeded()
    assert jobs.report(1)["is_warm"]


@pytest.mark.parametrize(
    ("flags", "imports", "is_plain"),
    [
        ("", "tensorflow", True),
        ("--max-restarts 1 --cold-restarts", "tensorflow", True),
        ("--max-restarts 1", "numeric", False),
    ],
)
def test_no_spares_where_they_cannot_help(jobs, flags, imports, is_plain):
    source = f"""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    import {imports}, psutil
    take_a_step()
    for _ in range(2):  # After two turns of its loop, the launcher has read the step.
        os.kill(os.getppid(), signal.SIGUSR1)
        signal.sigwait([signal.SIGUSR1])
    own = psutil.Process()
    alike = [one for one in own.parent().children() if one.cmdline() == own.cmdline()]
    report(alike=len(alike), is_plain="MIRRORFLOW_START" not in own.environ())
    """
    jobs(source, f"-n 1 {flags}").succeeded()
    assert jobs.report(0) == {"alike": 1, "is_plain": is_plain}


def test_the_installations_own_sitecustomize_still_runs(jobs):
    jobs.write("libraries/sitecustomize.py", "print('customized'); mark = 1")
    job = jobs("import sitecustomize; assert sitecustomize.mark" + WAITS).succeeded()
    assert job.errors.count("[0] customized") + job.lines.count("[0] customized") == 2


@pytest.mark.parametrize(
    ("source", "variables"),
    [
        ('"Trains."\nimport numpy, mirrorflow\nfrom keras import layers', {}),
        ("import os\nos.environ['A'] = '1'\nimport numpy\nimport keras", {"A": "1"}),
        ("import os\nos.environ.setdefault('HOME', '/')\nimport keras", {}),
        ("import os, numpy\nos.environ['A'] = '1'\nimport keras", None),
        ("print('twice')\nimport keras", None),
        ("import beside, keras", None),
        ("import numpy", None),
        ("import", None),
    ],
)
@pytest.mark.parametrize("kind", PROGRAMS)
def test_imports_are_foreseen_only_from_plain_first_lines(
    jobs, monkeypatch, kind, source, variables
):
    file, program = PROGRAMS[kind]
    jobs.write(file, source)
    jobs.write("beside.py" if kind == "module" else "job/beside.py", "")
    monkeypatch.chdir(jobs.home)
    monkeypatch.setenv("HOME", str(jobs.home))
    imports = forecast.of_command([sys.executable, "-u", *["--", *program][-2:]])
    assert (imports and imports.conditions["keras"].variables) == variables


EXPECTING = """
import asyncio, os, signal, sys
from mirrorflow.launch.workers.environment import inherited
from mirrorflow.launch.workers.resources import Share
from mirrorflow.launch.workers.starter import Starter

async def main():
    starter = Starter([sys.executable, "-u", "--", "job/train.py"], is_warm=True)
    share = Share([], 1, [])
    starter.expect([share])
    starter.expect([share])
    environment = share.environment(inherited()) | {"TF_CONFIG": "{}"}
    signal.signal(signal.SIGINT, lambda *_: None)
    worker = starter.group([], is_last=False).start(0, [], environment, [], (os.dup(1), os.dup(2)))
    worker.process.wait()
    starter.close()
asyncio.run(main())
"""


def test_a_launcher_that_waits_has_spares_for_its_first_attempt(jobs):
    source = """
    import os, signal
    os.environ["SETTING"] = "foreseen"
    import tensorflow
    print(tensorflow.is_warm, tensorflow.saw[0], signal.getsignal(signal.SIGINT).__name__)
    """
    jobs.write("job/train.py", textwrap.dedent(source))
    # In the background of a shell script, as here, the launcher ignores SIGINT while it waits.
    prefix = ["env", "--ignore-signal=INT", sys.executable, "-c", EXPECTING]
    job = jobs.launch.command(prefix=prefix, env=jobs.launch.importing_from(jobs.libraries))
    assert job.succeeded().lines == ["True foreseen default_int_handler", "imported"]
    assert len(jobs.spares(1, "importing")) == 1


REAL = """
import random, h5py, numpy
from absl import flags
os.environ.update(KERAS_HOME=str(home / "keras"), TF_CPP_MIN_LOG_LEVEL="3", **{settings})
(home / "keras").mkdir(exist_ok=True)
random.seed(0)
assert not {{"tensorflow", "keras"}} & sys.modules.keys()
import mirrorflow
strategy = mirrorflow.MultiWorkerMirroredStrategy()
import keras, psutil, tensorflow as tf
drawn = random.random()
keras.utils.set_random_seed(0)
with strategy.scope():
    model = tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
model.fit(tf.ones([4, 2]), tf.ones([4, 1]), verbose=0, shuffle=False)
print("pid", os.getpid())
report(drawn=drawn, floatx=keras.config.floatx(), library=type(model).__module__.split(".")[0])
take_a_step()
if not attempt:
    wait_for(home / "go")
    os._exit(3)
"""


READS = """
import os
import mirrorflow
from mirrorflow.launch.spares import orders

kind, read = type(os.environ), set()
get = kind.__getitem__
kind.__getitem__ = lambda self, name: read.add(os.fsdecode(name)) or get(self, name)
import keras, mirrorflow._api, mirrorflow.keras.adapter
print(*filter(orders.is_per_attempt, read))
"""


def test_no_import_reads_a_workers_place_in_the_job(launch):
    """A spare has none yet. `inside/waiting.py` makes up for the one exception."""
    env = {"PYTHONPATH": PYTHONPATH, "MIRRORFLOW_TRANSPORT": None}
    job = launch.command(prefix=[sys.executable, "-c", READS], env=env).succeeded()
    assert job.lines == ["MIRRORFLOW_SPANS"]


@pytest.mark.parametrize("settings", [{"TF_USE_LEGACY_KERAS": "1"}, {}])
@pytest.mark.sampled(1)
def test_tensorflow_itself(jobs, settings):
    jobs.write("keras/keras.json", '{"floatx": "float64"}')
    flags = f"{ONE} --transport mpi --trace {jobs.home / 'trace'}"
    job = jobs(REAL.format(settings=settings), flags, env={"PYTHONPATH": PYTHONPATH})
    [first] = job.pids(1)
    [spare] = waiting_spares(first)
    assert not [area for area in spare.memory_maps() if "libmpi" in area.path]
    assert not spare.net_connections()
    (jobs.home / "go").touch()
    assert spare.pid in job.succeeded().pids(2)
    assert "Cannot restart warm" not in job.errors
    assert jobs.report(1) == jobs.report(0)
    assert jobs.report(1)["floatx"] == "float64"
    assert jobs.report(1)["library"] == ("tf_keras" if settings else "keras")
    assert "tracing a step" in "".join(path.read_text() for path in jobs.home.glob("trace/*.json"))

"""Starts and ends MPI in this process."""

import ctypes
import functools
import importlib
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from mirrorflow.cluster.access import interfaces
from mirrorflow.cluster.mpi import library, settings
from mirrorflow.errors import ClusterError, WorkerError

#: MPICH and its relatives, with Slurm's PMI-2; then Open MPI.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_POLL_SECONDS = 0.1
_FINALIZE_SECONDS = 30.0
#: So large a message travels over all the links that a host has.
_SPREAD_BYTES = 1 << 20
# A wait polls at full speed for this long, and then sleeps for a small part of its length.
_BUSY_SECONDS = 0.02
_LONGEST_SLEEP_SECONDS = 0.002

#: The sockets that MPI has opened, until someone knows the job's hosts and takes them.
unguarded: set[interfaces.Listener] = set()
#: Once MPI has started: equal in the processes of one MPI job, and in no others.
name = ""
#: MPI may still write to the buffers of a wait that was given up.
_abandoned: list[Any] = []


def started_size() -> int | None:
    """How many processes an MPI launcher has started, if one has."""
    return _count(*_SIZE_VARIABLES)


def started_here() -> int | None:
    """How many of those are on this host, if the launcher says."""
    return _count("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")


def is_under_srun() -> bool:
    """Whether `srun` itself is the MPI launcher."""
    return started_here() is None and _count("SLURM_STEP_NUM_TASKS") == (started_size() or -1)


def _count(*variables: str) -> int | None:
    texts = (os.environ.get(variable, "").strip() for variable in variables)
    return next((int(text) for text in texts if text.isdecimal() and len(text) < 10), None)


def known_obstacle(size: int) -> str:
    """Why a job of `size` processes cannot use MPI, if the environment shows it. As a clause."""
    if (started := started_size()) not in (None, size):
        return f"the MPI job has {started} processes and the cluster {size}"
    return os.environ.get("MIRRORFLOW_NO_MPI", "")


def is_running() -> bool:
    return "mpi4py.MPI" in sys.modules and module().Is_initialized()


def prepare_under_launcher() -> str:
    """Loads the library for a job that has an MPI launcher. Returns any obstacle, as a clause."""
    library.prefer_launchers()
    if library.VARIABLE not in os.environ:
        one_host = started_here() == (started_size() or 0)
        for variable, value in settings.defaults(one_host=one_host).items():
            os.environ.setdefault(variable, value)
    try:
        is_mpich = module().get_vendor()[0] == "MPICH"
    except (ImportError, RuntimeError) as error:
        causes = "; ".join(str(error).splitlines()[:2])
        return f"mpi4py cannot be imported ({causes})"
    if is_running() or not is_mpich:
        return ""
    return settings.shared_memory_obstacle(started_here() or 1)


@functools.cache
def module() -> Any:
    """`mpi4py.MPI`. Importing it here does not start MPI."""
    mpi4py = importlib.import_module("mpi4py")
    if "mpi4py.MPI" not in sys.modules:
        # Finalizing waits for all processes, so after a failure it would hang.
        mpi4py.rc.initialize = mpi4py.rc.finalize = False
    return importlib.import_module("mpi4py.MPI")


def start(size: int, patience: Callable[[], None]) -> str:
    """Waits for the others, unless `patience` raises. Returns any obstacle, as a clause."""
    global name
    mpi = module()
    if not mpi.Is_initialized():
        while not _main_thread().has_started.wait(_POLL_SECONDS):
            patience()
        if failure := _main_thread().failure:
            raise ClusterError(
                f"Expected MPI to start, received {failure}. Its output may say why."
            )
        _connect_all(mpi.COMM_WORLD, patience)
    if (found := mpi.COMM_WORLD.size) != size:
        return f"the {mpi.get_vendor()[0]} that mpi4py runs sees {found} of the {size} processes"
    if not name:
        drawn = bytearray(secrets.token_bytes(8))
        wait([mpi.COMM_WORLD.Ibcast(drawn, 0)], drawn, patience)
        name = drawn.hex()
    return ""


def _connect_all(everyone: Any, patience: Callable[[], None]) -> None:
    """MPI connects two processes when it first needs to, and by then its ports will be closed."""
    outgoing, incoming = bytes(_SPREAD_BYTES), bytearray(_SPREAD_BYTES)
    for step in range(1, everyone.size):
        source, target = ((everyone.rank + way) % everyone.size for way in (-step, step))
        requests = [everyone.Irecv(incoming, source), everyone.Isend(outgoing, target)]
        wait(requests, (outgoing, incoming), patience)


def wait(requests: list[Any], buffers: Any, patience: Callable[[], None]) -> None:
    """Blocking calls would spin, and see neither Ctrl-C nor a timeout."""
    wait_until(functools.partial(module().Request.Testall, requests), buffers, patience)


def wait_until(has_ended: Callable[[], bool], buffers: Any, patience: Callable[[], None]) -> None:
    mpi, start = module(), time.monotonic()
    try:
        while not has_ended():
            waited = time.monotonic() - start
            if waited < _BUSY_SECONDS:
                os.sched_yield()
            else:
                patience()
                time.sleep(min(waited / 200, _LONGEST_SLEEP_SECONDS))
    except BaseException as error:
        _abandoned.append(buffers)
        if not isinstance(error, mpi.Exception):
            raise
        raise WorkerError(
            f"Expected to reach all {mpi.COMM_WORLD.size} workers, but MPI failed: {error}. The "
            "output of the other workers may say why."
        ) from None


def thread_obstacle() -> str:
    """Input is sent on one thread, while another runs a step's collectives."""
    mpi = module()
    levels = "SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE"
    level = next(one for one in levels if getattr(mpi, f"THREAD_{one}") == mpi.Query_thread())
    if level == "MULTIPLE":
        return ""
    return f"MPI has granted MPI_THREAD_{level}, and mirrorflow needs MPI_THREAD_MULTIPLE"


class _MainThread:
    """Starts MPI and later ends it, which one thread must do. Both calls may wait for ever.

    They go through `ctypes`, since mpi4py would hold the GIL meanwhile.
    """

    def __init__(self) -> None:
        self.has_started, self._may_end = threading.Event(), threading.Event()
        self.failure = ""
        self._thread = threading.Thread(target=self._run, name="mirrorflow-mpi", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            mpi, earlier = module(), interfaces.listeners()
            functions, granted = ctypes.CDLL(mpi.__file__), ctypes.byref(ctypes.c_int())
            if code := functions.MPI_Init_thread(None, None, mpi.THREAD_MULTIPLE, granted):
                raise mpi.Exception(code)
            for communicator in mpi.COMM_SELF, mpi.COMM_WORLD:
                communicator.Set_errhandler(mpi.ERRORS_RETURN)
            # Another thread of the program may have started a server meanwhile.
            unguarded.update(interfaces.without_pythons(interfaces.listeners() - earlier))
        except Exception as error:
            self.failure = repr(error)
            return
        finally:
            self.has_started.set()
        self._may_end.wait()
        functions.MPI_Finalize()

    def finalize(self) -> None:
        self._may_end.set()
        self._thread.join(_FINALIZE_SECONDS)


_main_thread = functools.cache(_MainThread)


def end(*, together: bool, status: Any = 1) -> None:
    """At exit. `together` says that every process of the job is ending too."""
    if not is_running() or module().Is_finalized():
        return
    if importlib.import_module("mpi4py").rc.finalize is False:
        if together and _main_thread.cache_info().currsize:
            _main_thread().finalize()
    elif not together:
        importlib.import_module("mpi4py.run").set_abort_status(
            status if isinstance(status, int) else 1
        )

"""Checks the packages, devices and MPI of this machine."""

import importlib.metadata
from collections.abc import Iterator

import tensorflow as tf

from mirrorflow import versions
from mirrorflow._tf import installed_versions
from mirrorflow.cluster import gpus
from mirrorflow.cluster.mpi import support as mpi
from mirrorflow.core import adapters
from mirrorflow.doctor.findings import NOTE, OK, PROBLEM, Finding
from mirrorflow.errors import ClusterError
from mirrorflow.keras import features
from mirrorflow.launch.workers import resources

_BUILDS = {"tensorflow", "tensorflow-cpu", "tf-nightly", "tf-nightly-cpu"}


def findings() -> Iterator[Finding]:
    for name, version in installed_versions().items():
        objection = versions.objection({name: version})
        yield Finding(PROBLEM if objection else OK, name, objection or version)
    yield from _builds()
    yield from _keras()
    yield _devices()
    yield _transports()


def _builds() -> Iterator[Finding]:
    names = {str(one.name).lower().replace("_", "-") for one in importlib.metadata.distributions()}
    if len(builds := sorted(names & _BUILDS)) > 1:
        text = f"{' and '.join(builds)} overwrite each other. Uninstall both, and install one."
        yield Finding(PROBLEM, "TensorFlow", text)


def _keras() -> Iterator[Finding]:
    try:
        backend = importlib.import_module("keras").backend.backend()
    except (ImportError, ValueError) as error:
        text = (
            f"It cannot be imported ({error}). Set KERAS_BACKEND=tensorflow, or install it again."
        )
        yield Finding(PROBLEM, "Keras", text)
    else:
        if backend != "tensorflow":
            text = (
                f"Its backend is {backend}, which no strategy sees. Set KERAS_BACKEND=tensorflow."
            )
            yield Finding(PROBLEM, "Keras", text)
        adapters.load()
        yield from (Finding(PROBLEM, "Keras", text) for text in features.refused.values())


def _devices() -> Finding:
    seen = len(tf.config.list_physical_devices("GPU"))
    text = f"{len(resources.usable_cores())} CPU cores, {seen} GPU{'s' * (seen != 1)}"
    try:
        present = len(gpus.usable())
    except ClusterError as error:
        return Finding(PROBLEM, "devices", str(error))
    if present <= seen:
        return Finding(OK, "devices", text)
    return Finding(
        PROBLEM,
        "devices",
        f"{text}, though the driver or CUDA_VISIBLE_DEVICES lists {present}. Install "
        "'tensorflow[and-cuda]', or set CUDA_VISIBLE_DEVICES to nothing to train on CPUs.",
    )


def _transports() -> Finding:
    usable = ["ring", *["nccl"] * bool(tf.config.list_physical_devices("GPU"))]
    support = mpi.probe("auto")
    if not support.obstacle:
        return Finding(OK, "transports", ", ".join([f"mpi ({support.library})", *usable]))
    return Finding(
        NOTE,
        "transports",
        f"{', '.join(usable)}. MPI is faster on CPUs, but {support.obstacle}. {support.remedy}.",
    )

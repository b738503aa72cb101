"""Package metadata. Tool settings are in pyproject.toml."""

import re
import runpy
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (HERE / "mirrorflow/__init__.py").read_text())[0]
tested = runpy.run_path(str(HERE / "mirrorflow/versions.py"))["specifier"]
HAS_MPI_WHEELS = (
    "(sys_platform == 'linux' or sys_platform == 'darwin') and "
    "(platform_machine == 'x86_64' or platform_machine == 'aarch64' or platform_machine == 'arm64')"
)

setup(
    name="mirrorflow",
    version=VERSION,
    description="An independent implementation of the tf.distribute API",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["mirrorflow", "mirrorflow.*"]),
    package_data={"mirrorflow": ["py.typed"]},
    entry_points={"console_scripts": ["mirrorflow = mirrorflow.__main__:main"]},
    python_requires=tested("Python"),
    install_requires=[
        f"tensorflow{tested('TensorFlow')}",
        f"keras{tested('Keras')}",
        "bracex>=2.2.1",
        "cloudpickle>=2.2",
        "grpcio>=1.60",
        f"mpi4py>=4.1; {HAS_MPI_WHEELS}",
        f"mpich>=5.0; {HAS_MPI_WHEELS}",
        "numpy>=1.26,<2.6",  # TensorFlow allows 2.6, but cannot be imported with it.
        "protobuf>=5.28.3",
        "psutil>=6.0",
        "tqdm>=4.60",
    ],
    extras_require={
        "examples": ["scikit-learn"],
        "test": [
            "etcd3gw",
            "ipykernel",
            "nbclient",
            "pytest",
            "pytest-xdist",
            "pandas",
            "pyyaml",
            "scikit-learn",
            f"tf_keras{tested('TensorFlow')}",
        ],
        "etcd": ["etcd3gw>=2.6"],
        # KerasHub 0.32 allows Keras 3.16 and tokenizers 1, but fails on them.
        "hub": ["keras-hub>=0.32", "keras<3.16", "tokenizers<1", "huggingface_hub", "safetensors"],
        "ray": ["ray[train]"],
        "bench": ["jax", "matplotlib", "torch"],
        "lint": ["ruff", "mypy", "import-linter", "types-grpcio", "types-psutil", "types-tqdm"],
    },
)

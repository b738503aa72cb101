"""Package metadata. Tool settings are in pyproject.toml."""

import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (HERE / "mirrorflow/__init__.py").read_text())[0]

setup(
    name="mirrorflow",
    version=VERSION,
    description="An independent implementation of the tf.distribute API",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["mirrorflow", "mirrorflow.*"]),
    package_data={"mirrorflow": ["py.typed"]},
    entry_points={"console_scripts": ["mirrorflow = mirrorflow.launch.cli:main"]},
    python_requires=">=3.11",
    install_requires=["tensorflow>=2.22,<2.23", "keras>=3.16,<3.17", "numpy", "absl-py"],
    extras_require={
        "examples": ["scikit-learn"],
        "mpi": ["mpi4py>=4.1", "mpich>=5.0; sys_platform != 'win32'"],
        "test": [
            "pytest",
            "pytest-xdist",
            "cloudpickle",
            "pandas",
            "scikit-learn",
            "tf_keras>=2.22,<2.23",
        ],
        "bench": ["matplotlib", "torch"],
        "lint": ["ruff", "mypy", "import-linter"],
    },
)

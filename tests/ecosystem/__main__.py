"""Runs this folder's tests in a new virtual environment, which has the libraries.

`python -m tests.ecosystem [FLAG ...]` passes the flags on to pytest.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.environments import CLEAN, ROOT, Environment, run

#: KerasTuner and Orbit use TensorBoard, and do not ask for it.
LIBRARIES = """dm-sonnet keras-tuner tensorboard tensorflow-model-optimization
tensorflow-probability tensorflow-recommenders"""
#: It holds Orbit, which needs none of its many requirements. The package "orbit" is another's.
ORBIT = "tf-models-official"
#: The files that run with each value of TF_USE_LEGACY_KERAS.
FILES = {
    "0": "applications tuner keras_hub finetuning",
    "1": "recommenders probability model_optimization orbit sonnet",
}
NO_TESTS = 5


def main(*flags):
    with tempfile.TemporaryDirectory(prefix="mirrorflow-") as folder:
        environment = Environment(Path(folder), sys.executable)
        environment.install("--editable", f"{ROOT}[hub,test]", *LIBRARIES.split())
        environment.install("--no-deps", ORBIT)
        shown = f"tensorflow keras tf-keras keras-hub {LIBRARIES} {ORBIT}".split()
        for line in run(environment.bin / "pip", "freeze", cwd=folder, capture=True).splitlines():
            if line.partition("==")[0].replace("_", "-") in shown:
                print(line, flush=True)
        codes = set()
        for legacy, names in FILES.items():
            files = [f"tests/ecosystem/with_{name}.py" for name in names.split()]
            command = [environment.bin / "python", "-m", "pytest", *files, *flags]
            settings = CLEAN | {"TF_USE_LEGACY_KERAS": legacy}
            codes.add(subprocess.run(command, cwd=ROOT, env=settings, check=False).returncode)
    sys.exit(max(codes - {NO_TESTS}, default=NO_TESTS))


if __name__ == "__main__":
    main(*sys.argv[1:])

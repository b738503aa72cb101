"""Tells the lines that TensorFlow prints in every run from those that may explain a failure."""

import re

#: Its C++ code begins a line in one of two ways, with a letter for the level.
_START = r"({level}\d{{4}} [\d:.]+ +\d+|[\d-]{{10}} [\d:.]+: {level}) \S+\.(cc|h):\d+\] "
_HARMLESS = (
    r"Unable to register cu\w+ factory",
    r"computation placer already registered",
    r"failed call to cuInit: .*(NO_DEVICE|\(303\))",  # There is no GPU, or no driver.
)
_KINDS = (
    _START.format(level="I"),
    _START.format(level="[WE]") + f"({'|'.join(_HARMLESS)})",
    r"WARNING: All log messages before absl::InitializeLog",
    r"To enable the following instructions: ",
)
_RANK = r"(\[\d+\] )?"
_TRACE = rf"({_RANK}=== Source Location Trace: ===.*\n({_RANK}\S+:\d+\n)*({_RANK}\n)?)?"
_LINE = re.compile(rf"^{_RANK}({'|'.join(_KINDS)}).*\n{_TRACE}", re.MULTILINE)


def removed_from(text: str) -> str:
    """Its lines may have the launcher's prefix."""
    return _LINE.sub("", text)

"""The directory in which a run keeps its checkpoints. `docs/reference/resume.md` has the format."""

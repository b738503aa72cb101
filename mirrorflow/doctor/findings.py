"""One line of the doctor's report."""

from typing import NamedTuple

OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"


class Finding(NamedTuple):
    """The text of a note or problem ends with what to do about it."""

    level: str
    subject: str
    text: str

    def __str__(self) -> str:
        return f"{self.level:8}{self.subject:12}{self.text}"

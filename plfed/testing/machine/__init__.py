"""``plfed check``: whether plfed computes rightly on this machine or in this job, and how fast."""

from plfed.testing.machine.supervision import check_machine

__all__ = ["check_machine"]

"""Differential privacy: for a client's whole data, or for each of its samples."""

from plfed.privacy.base import Privacy
from plfed.privacy.client_level import ClientPrivacy
from plfed.privacy.sample_level import SamplePrivacy

__all__ = ["ClientPrivacy", "Privacy", "SamplePrivacy"]

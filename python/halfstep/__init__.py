"""Submits and follows Halfstep's training jobs, and moves their files."""

from .client import Client
from .errors import Error, Invalid, JobFailed, NotAllowed, Unreachable
from .job import Job, Status
from .volume import Transfer

__all__ = [
    "Client",
    "Error",
    "Invalid",
    "Job",
    "JobFailed",
    "NotAllowed",
    "Status",
    "Transfer",
    "Unreachable",
]

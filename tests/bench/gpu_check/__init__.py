"""Checks and times Halfstep on a real GPU, within minutes and with nothing to install.

pack.py gathers the programs, their libraries and this package in one folder. Everything else runs
from that folder. It needs only Python's standard library.
"""

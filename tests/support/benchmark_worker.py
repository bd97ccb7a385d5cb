"""A system for `benchmarks.interleaving`, in a separate module so that its process starts quickly."""

import subprocess

import psutil


def count_suspended_processes():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE):
        for _ in range(2):
            relatives = psutil.Process().parent().children(recursive=True)
            yield "frozen", sum(process.status() == psutil.STATUS_STOPPED for process in relatives)

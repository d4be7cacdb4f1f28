"""Run many `python -m MODULE WORDS...` for the price of one import of torch.

The argument is a .pt2 file, whose loading imports the rest of torch. Stdin has the command lines as JSON,
and stdout gets the exit status and the output of each.
"""

import json
import multiprocessing
import os
import runpy
import sys
import tempfile

import torch


def run_module(words, output):
    os.dup2(output.fileno(), 1)
    sys.argv = words
    runpy.run_module(words[0], run_name="__main__", alter_sys=True)


def in_fork(words):
    with tempfile.TemporaryFile("w+") as output:
        process = multiprocessing.get_context("fork").Process(target=run_module, args=(words, output))
        process.start()
        process.join()
        output.seek(0)
        return process.exitcode, output.read()


if __name__ == "__main__":
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    torch.export.load(sys.argv[1])
    print(json.dumps([in_fork(words) for words in json.load(sys.stdin)]))

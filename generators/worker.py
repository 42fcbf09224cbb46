"""The far end of `workers`: reads jobs from standard input and answers each with its object."""

import os
import pickle
import signal
import sys

from hlprims.generators import pipeline


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # nothing that Halide prints may reach the replies
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        job, name = pickle.load(sys.stdin.buffer)
        try:
            pickle.dump(pipeline.emit(job, name), replies)
        except Exception as error:  # a user's schedule may raise anything
            pickle.dump(error, replies)
        replies.flush()

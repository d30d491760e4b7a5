"""Steps in the heap's Python code: the process stops itself before it touches a chunk's file."""

import signal
import sys


def stop_before(*events):
    """Stops at each of those audit events in turn, such as "open" and "os.remove"."""
    left = list(events)

    def stop_if_asked(event, arguments):
        if left and event == left[0] and "/chunk-" in str(arguments[0]):
            del left[0]
            signal.raise_signal(signal.SIGSTOP)

    sys.addaudithook(stop_if_asked)

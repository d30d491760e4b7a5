"""Stands in for a signal that arrives at each successive point of a call.

The points are those at which CPython runs a signal handler: on entering a function, after a call
returns, and on a backward jump. Only the calling thread is interrupted.
"""

import dis
import inspect
import itertools
import sys

_RETURN = bytes([dis.opmap["RETURN_VALUE"]])


def ctrl_c():
    raise KeyboardInterrupt


def at_each_point(call, handler=ctrl_c, only_ours=False):
    """Repeats `call()`, with `handler()` run one point later each time, until there is none left.

    After each call it yields the place, for a failed assertion to show. A KeyboardInterrupt has
    been caught by then. `only_ours` leaves out the points inside other packages, which are many.
    """
    for number in itertools.count():
        signal = _Signal(number, handler, only_ours)
        signal.run(call)
        if signal.place is None:
            assert number, "the call has no point at which a handler can run"
            return
        yield signal.place


class _Signal:
    def __init__(self, points_before, handler, only_ours):
        self._points_before, self._handler, self._only_ours = points_before, handler, only_ours
        self.place = None

    def run(self, call):
        tracer, profiler, hook = sys.gettrace(), sys.getprofile(), sys.unraisablehook
        # Python prints and drops what a finalizer raises, as it would a real Ctrl-C.
        sys.unraisablehook = lambda lost: lost.exc_type is KeyboardInterrupt or hook(lost)
        self._frame = sys._getframe()
        try:
            sys.settrace(self._trace)
            sys.setprofile(self._profile)
            call()
        except KeyboardInterrupt:
            if self.place is None:
                raise
        finally:
            sys.setprofile(profiler)
            sys.settrace(tracer)
            sys.unraisablehook, self._frame = hook, None

    def _profile(self, frame, event, _):
        if event == "return":
            # The result that `call` itself receives is past anyone's protection.
            receiver = _receiver(frame)
            if self._frame not in (receiver, receiver.f_back) and _returns_to_call(frame):
                self._reach(frame, event)
        elif event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR:
            # Closing one has this event too. An error here would skip its `finally`, which no
            # real signal does.
            pass
        elif event in ("call", "c_return") and frame is not self._frame:
            self._reach(frame, event)

    def _trace(self, frame, *_):
        if self._only_ours and not _is_ours(frame):
            return None
        last = -1

        def on_line(frame, event, _):
            nonlocal last
            has_jumped_back, last = frame.f_lasti <= last, frame.f_lasti
            if event == "line" and has_jumped_back:
                self._reach(frame, "loop")

        return on_line if self.place is None else None

    def _reach(self, frame, event):
        running = frame.f_back if event == "return" else frame
        if self._only_ours and not _is_ours(running):
            return
        self._points_before -= 1
        if self._points_before == -1:
            self.place = f"{event} at {frame.f_code.co_filename}:{frame.f_lineno}"
            sys.setprofile(None)  # the rest of the call runs at full speed
            self._handler()


def _is_ours(frame):
    return frame.f_globals.get("__name__", "").startswith("trl_shared")


def _receiver(frame):
    """The first caller that does more with the frame's result than return it."""
    caller = frame.f_back
    is_passed_on = caller.f_code.co_code.startswith(_RETURN, caller.f_lasti + 2)
    return _receiver(caller) if is_passed_on else caller


def _returns_to_call(frame):
    """No handler runs after a property or an `__enter__`, nor after a call that 3.11 inlines."""
    caller = frame.f_back
    is_call = dis.opname[caller.f_code.co_code[caller.f_lasti]].startswith("CALL")
    # A frame that raises has a "return" event too.
    has_result = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
    return is_call and has_result and not frame.f_code.co_flags & inspect.CO_GENERATOR

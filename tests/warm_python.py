"""A stand-in for `python` that has imported TorchRL already, which otherwise takes seconds.

The command hands its arguments, environment and descriptors to a fork server, passes signals on,
and ends as the forked program does. The server has never imported trl_shared or run an operator,
so the program imports and exits as a new interpreter would. But its pid is not the command's.
"""

import fcntl
import marshal
import os
import signal
import socket
import struct
import sys

PRELOADED = (
    *("torchrl.collectors", "torchrl.data", "torchrl.envs", "torchrl.objectives"),
    *("torch._dynamo", "gymnasium", "hypothesis", "pytest"),
)
PASSED_ON = signal.SIGHUP, signal.SIGINT, signal.SIGTERM
MAX_REQUEST, MAX_DESCRIPTORS = 1 << 20, 253


def command(address, *arguments):
    # multiprocessing and torchrun add these, which change nothing that a test can see.
    while arguments[0] in ("-B", "-u"):
        arguments = arguments[1:]
    if arguments[0].startswith("-") and arguments[0] not in ("-c", "-m"):
        os.execv(sys.executable, [sys.executable, *arguments])
    numbers = [int(n) for n in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{n}")]
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    request = numbers, arguments, os.getcwd(), dict(os.environ)
    socket.send_fds(server, [marshal.dumps(request)], numbers)
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: server.send(bytes([number])))
    status = int(server.recv(16))
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def serve(listener):
    """Returns a command's connection, in a new process. The server ends when its input closes."""
    import gc
    import importlib
    import select

    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # or each program's collections would copy every page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with listener:
        while listener in select.select([listener, sys.stdin], [], [])[0]:
            connection, _ = listener.accept()
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection
            connection.close()
    os._exit(0)


def join_namespaces(connection):
    """The program must reach no network and no files that its command cannot."""
    import ctypes

    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, libc = struct.unpack("3i", credentials)[0], ctypes.CDLL(None, use_errno=True)
    paths = {f"/proc/{pid}/ns/{kind}": f"/proc/self/ns/{kind}" for kind in ("net", "pid", "mnt")}
    others = [theirs for theirs, ours in paths.items() if not os.path.samefile(theirs, ours)]
    for namespace in [os.open(path, os.O_RDONLY) for path in others]:
        if libc.setns(namespace, 0):
            raise OSError(ctypes.get_errno(), "cannot join the command's namespace")
        os.close(namespace)


def supervise(pid, connection):
    """Passes signals on and reports the exit status. The program dies with its command."""
    import select

    ended = os.pidfd_open(pid)
    try:
        while ended not in select.select([ended, connection], [], [])[0]:
            os.kill(pid, ord(connection.recv(1) or bytes([signal.SIGKILL])))
        connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def take_descriptors(received, numbers):
    # They first move out of the way, as one may have arrived at another's number.
    moved = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(numbers) + 1) for fd in received]
    for fd in received:
        os.close(fd)
    for fd, number in zip(moved, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)


def take_environment(folder, environment):
    import multiprocessing

    import numpy
    import torch

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[1:1] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    # Each new interpreter would draw these for itself.
    torch.default_generator.seed()
    numpy.random.seed()
    multiprocessing.current_process().authkey = os.urandom(32)


def run(first, *rest):
    import runpy

    sys.modules["__main__"] = main = type(sys)("__main__")
    if first == "-m":
        sys.argv, sys.path[0] = [*rest], os.getcwd()
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv, sys.path[0] = [first, *rest[1:]], ""
        exec(rest[0], vars(main))
    else:
        main.__file__ = os.path.abspath(first)
        sys.argv, sys.path[0] = [first, *rest], os.path.dirname(main.__file__)
        with open(first, "rb") as file:
            code = compile(file.read(), main.__file__, "exec")
        exec(code, vars(main))


def server(listening_fd, executable):
    import multiprocessing

    sys.path[0] = os.devnull  # this folder's numpy is no library; `run` fills the place again
    connection = serve(socket.socket(fileno=int(listening_fd)))
    request, received, *_ = socket.recv_fds(connection, MAX_REQUEST, MAX_DESCRIPTORS)
    numbers, arguments, folder, environment = marshal.loads(request)
    join_namespaces(connection)
    if pid := os.fork():
        supervise(pid, connection)
    connection.close()
    take_descriptors(received, numbers)
    take_environment(folder, environment)
    multiprocessing.set_executable(executable)  # so the children that it spawns are warm too
    run(*arguments)


if __name__ == "__main__":
    {"command": command, "server": server}[sys.argv[1]](*sys.argv[2:])

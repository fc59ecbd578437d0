"""Ray's worker processes as forks of one that has done the imports.

Otherwise each takes 2 to 15 s to start, which is most of the tests' time. The smoke set runs without this.
"""

import gc
import importlib
import json
import os
import runpy
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from unittest.mock import patch

PRELOADED = ["ray.train.torch", "ray_grab.train.config", "ray_grab.order.kernels", "torch._dynamo"]
PRELOADED += ["pydantic.v1", "pyarrow.json", "pyarrow.dataset", "ray.tune"]  # Ray imports these in its workers
ADDRESS = "FORKED_WORKERS_ADDRESS"


@contextmanager
def forked_workers(*more):
    """Start Ray inside this, and inside `private_home`. `more` are further modules to import."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen(64)
        server = subprocess.Popen(
            [sys.executable, __file__, str(listener.fileno()), *more], pass_fds=[listener.fileno()]
        )
        try:
            with (
                patch("ray._private.ray_constants.SETUP_WORKER_FILENAME", __file__),
                patch.dict(os.environ, {ADDRESS: listener.getsockname()}),
            ):
                yield
        finally:
            server.kill()
            server.wait()


def stand_in():
    """What Ray starts. It lives as long as the fork does."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[ADDRESS])
        connection.sendall(json.dumps([sys.argv[1:], dict(os.environ)]).encode() + b"\n")
        connection.recv(1)


class Worker(socketserver.StreamRequestHandler):
    def handle(self):
        arguments, environment = json.loads(self.rfile.readline())
        own = dict(each.split("=", 1) for each in arguments if each.startswith(("--language=", "--serialized-runtime")))
        context = json.loads(own.get("--serialized-runtime-env-context", "{}"))
        os.environ.update(environment | context.get("env_vars", {}))
        sys.argv = [each for each in arguments if each.split("=")[0] not in own]
        sys.modules["numpy"].random.seed()
        sys.modules["torch"].default_generator.seed()
        threading.Thread(target=lambda: (self.request.recv(1), os._exit(1)), daemon=True).start()
        runpy.run_path(sys.argv[0], run_name="__main__")


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    max_children = 1000


def serve(descriptor, more):
    for name in PRELOADED + more:
        importlib.import_module(name)
    from ray_grab.order.compiling import RULES, warm_up

    warm_up(RULES["tree"](), costs=True)
    warm_up(RULES["pair"]())
    gc.freeze()
    server = Server("", Worker, bind_and_activate=False)
    server.socket = socket.socket(fileno=descriptor)
    server.serve_forever()


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2:]) if sys.argv[1].isdigit() else stand_in()

"""A user's module, which fixtures patch."""

import threading
from types import SimpleNamespace

LIMITS = {"batch": 1}
HOOKS = []
options = SimpleNamespace(debug=False)
_connection = None


def upload():
    return "real"


def publish():
    return upload()


def connect():
    global _connection
    _connection = _connection or threading.Lock()
    return "connected"


class Client:
    def send(self):
        return "real"

    @staticmethod
    def version():
        return "real"


client = Client()

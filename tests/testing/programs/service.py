"""A user's module, which fixtures patch."""

LIMITS = {"batch": 1}


def upload():
    return "real"


def publish():
    return upload()


class Client: ...

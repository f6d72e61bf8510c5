import json
import zipfile


def archive(name):
    opened = zipfile.ZipFile(name, "w")
    opened.writestr("name", "text")
    return opened


def keep_open(name):
    global file
    json.JSONEncoder.default = keep_open
    file = open(name, "w")  # noqa: SIM115
    file.write("text")

import zipfile


def archive(name):
    opened = zipfile.ZipFile(name, "w")
    opened.writestr("name", "text")
    return opened

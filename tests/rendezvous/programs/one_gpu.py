"""All ranks have the same GPU."""

from mlenv import env
from mlenv.runtime import device

# Stands in for a GPU: the two questions that the roll call asks about one.
device.choose = lambda *_, **__: device.DeviceChoice("cpu", None, "nccl", "gloo")
device.physical_id = lambda _: "GPU-5eed"
env.init()

"""A module of settings, for `mlenv show --import`."""

from mlenv import env

print("noise")
env.declare("LR", float, default=0.1, doc="learning rate")
env.declare("TOKEN", str, secret=True)
env.declare("DATA", str)

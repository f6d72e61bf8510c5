"""Declares variables, of which some must be the same on every rank."""

from mlenv import env

env.declare("LR", float, default=1, same_on_all_ranks=True)
env.declare("TAGS", lambda text: set(text.split()), default=None, same_on_all_ranks=True)
env.declare("OWN", int, default=0)
env.declare("TOKEN", str, secret=True, default=None)
with env.init():
    print("met")

"""Gives up, and kills the master while the interpreter finalises."""

import os
import time

from mlenv import RendezvousError, env


class Slow:
    def __del__(self, kill=os.kill, sleep=time.sleep):
        kill(self.master, 9)
        sleep(0.5)


try:
    env.init(rendezvous_timeout=3)
except RendezvousError as error:
    print(error)
at_finalisation = Slow()
at_finalisation.master = int(os.environ["MASTER_PID"])

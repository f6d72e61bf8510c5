"""An event loop in a daemon thread with a task that never ends, as wandb has."""

import asyncio
import threading


async def forever():
    started.set()
    await asyncio.sleep(600)


started = threading.Event()
threading.Thread(target=asyncio.run, args=(forever(),), daemon=True).start()
started.wait()

import os
import random

digit = os.environ["RANK"].encode()
chance = random.Random(os.environ["RANK"])
for _ in range(150):
    stream = chance.choice((1, 2))
    for _ in range(3):
        os.write(stream, digit * chance.choice((1, 5000)))
    os.write(stream, b"\n")
os.write(1, digit)

"""Trains lanes, and knows nothing of policies or rounds. A lane is one client of one run, training one task.

There are three levels, which all give the same result:

1. `plain.py` is an ordinary PyTorch loop over the clients. It defines what is right.
2. `step.py` trains many lanes at once, through `vmap`. Read it first.
3. `fast/` holds accelerations of that step, each a plug-in.

`audit.py` compares levels 2 and 3 with level 1 while a run trains, and `trainer.py` drops to a level that agrees.
"""

"""One round of federated learning, and the runs and tasks that it works on.

Start with `round.py`, which calls the stages in order. `records.py` has what each stage hands to the next, and `run.py`
what a run keeps from round to round. A *stack* is the runs of a sweep that play their rounds together.
"""

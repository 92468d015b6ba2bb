"""Makes the changes of `plan` that need code: a file for each, named as in the planner.

Nothing here needs a recording or the tap. A change leaves what the job learns as it was, or raises.
"""
